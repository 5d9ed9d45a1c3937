"""Tells an app's webhook of a tick that failed or was refused, a failed wake, and a restore."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from carlos.base import files
from carlos.base.jobs import Priority
from carlos.base.tasks import Locks, Tasks, in_thread
from carlos.base.vault import Vault
from carlos.control.reports.posting import post
from carlos.db.journal.journal import DATA_RESTORED, Event, EventKind
from carlos.engine.instances import Instances
from carlos.model.addresses import Network
from carlos.model.errors import CarlosError, Unavailable
from carlos.model.lifecycle import Ending
from carlos.model.records import InstanceRecord
from carlos.model.timers import Status
from carlos.model.times import MINUTE, format_time

log = logging.getLogger(__name__)

QUIET_FOR = 15 * MINUTE  # after a message, for the same news of the same instance
RETRY_WAITS = (10, MINUTE, 5 * MINUTE)
_TIMEOUT = 10
_MOST_WAITING = 100  # messages of one app
_AT_ONCE = 8
_WAKE_FAILED = "wake failed"
_OF_TICKS = {Status.FAILED: "tick failed", Status.REFUSED: "tick refused"}


class _Delivery(BaseModel):
    """A message for a webhook. It is kept as a file until it is delivered or given up."""

    instance: InstanceRecord
    sealed_url: str
    message: dict[str, str | None]


class Webhooks:
    def __init__(self, instances: Instances, vault: Vault, allowed: Sequence[Network]) -> None:
        self._instances = instances
        self._journal = instances.services.journal
        self._jobs = instances.services.jobs
        self._vault = vault
        self.allowed = allowed
        self._directory = instances.services.layout.webhooks
        self._told: set[tuple[str, str, str]] = set()
        self._waiting: dict[str, list[asyncio.Task[None]]] = {}
        self._slots = asyncio.Semaphore(_AT_ONCE)
        # One at a time for each app, so that a dead receiver delays no other's.
        self._lock = Locks()
        self.deliveries = Tasks()

    async def resume(self) -> None:
        """Deliver the messages that were waiting when the box last stopped."""
        for delivery in await in_thread(_left_in, self._directory):
            self._queue(delivery)

    def hear(self, event: Event) -> None:
        instance = self._instances.living.get(event.instance_id)
        if not (instance and (news := _news_of(event))):
            return None
        text = instance.state.failure if news == _WAKE_FAILED else event.in_words()
        app, topic = instance.declared.app, (event.instance_id, news, event.data.get("name", ""))
        if app.sealed_webhook is None or topic in self._told:
            return None
        waiting = self._waiting[app.id] = [t for t in self._waiting.get(app.id, ()) if not t.done()]
        if len(waiting) >= _MOST_WAITING:
            return log.warning("%s: too many messages await its app's webhook", event.host)
        if news != DATA_RESTORED:  # each of those may have cost some writes
            self._told.add(topic)
            asyncio.get_running_loop().call_later(QUIET_FOR, self._told.discard, topic)
        message = {
            "id": files.new_id(),
            "event": news,
            "at": format_time(event.at),
            "app": app.name,
            "host": event.host,
            "timer": event.data.get("name"),
            "text": _as_chat_text(f"{event.host}: {text}"),
        }
        return self._queue(
            _Delivery(instance=instance.record, sealed_url=app.sealed_webhook, message=message)
        )

    def _queue(self, delivery: _Delivery) -> None:
        task = self.deliveries.spawn(self._keep_until_delivered(delivery), "a webhook")
        self._waiting.setdefault(delivery.instance.app_id, []).append(task)

    async def _keep_until_delivered(self, delivery: _Delivery) -> None:
        path = self._directory / f"{delivery.message['id']}.json"
        with suppress(OSError):  # a full disk must not hold back the news
            await in_thread(files.write, path, delivery.model_dump_json().encode())
        await self._deliver(delivery.instance, delivery.sealed_url, delivery.message)
        await in_thread(path.unlink, missing_ok=True)

    async def _deliver(self, instance: InstanceRecord, sealed_url: str, message: object) -> None:
        for wait in (*RETRY_WAITS, None):
            try:
                async with self._lock(instance.app_id):
                    return await self._post(self._vault.unseal(sealed_url), message)
            except CarlosError as error:
                if wait is None or not isinstance(error, Unavailable):
                    text = f"the webhook was not told: {error}"
                    return self._journal.record(instance, EventKind.TROUBLE, message=text)
                await asyncio.sleep(wait)
        return None

    async def _post(self, url: str, message: object) -> None:
        try:
            async with self._slots, asyncio.timeout(_TIMEOUT):
                await self._jobs.run(Priority.URGENT, post, url, message, self.allowed)
        except TimeoutError:
            raise Unavailable(f"it did not answer in {_TIMEOUT}s") from None


def _left_in(directory: Path) -> list[_Delivery]:
    """The deliveries that have a file in this directory, oldest first."""
    found = []
    with suppress(OSError):
        directory.mkdir(0o700)
    for path in directory.glob("*.json"):
        try:
            found.append(_Delivery.model_validate_json(path.read_bytes()))
        except (OSError, ValidationError):
            log.warning("cannot read the webhook message %s", path)
    return sorted(found, key=lambda delivery: delivery.message["at"] or "")


def _news_of(event: Event) -> str | None:
    if event.kind == EventKind.TICK:
        return _OF_TICKS.get(event.data["status"])
    if event.kind == EventKind.SLEPT and event.data["ending"] == Ending.FAILED_START:
        return _WAKE_FAILED
    return event.data.get("news")


def _as_chat_text(text: str) -> str:
    """Replace < and >, which a chat service would take for a link or a mention."""
    return text.replace("<", "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}").replace(
        ">", "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}"
    )
