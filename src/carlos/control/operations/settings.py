"""Changes an app's settings. One that could keep it from starting is tried first."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from carlos.control.context import Caller, Context, amend, find_app, ids_of
from carlos.control.operations.apps import AppRow, forget_templates, row
from carlos.control.operations.project_settings import require_every_box_to_limit
from carlos.control.operations.variables import first_to_try, try_if_working
from carlos.control.remote_calls import at_its_owner
from carlos.control.reports.posting import checked_url
from carlos.model import names
from carlos.model.records import App, Sleep, Swap
from carlos.model.screen import path_globs
from carlos.model.sizes import parse_cpu_limit, parse_disk_limit, parse_memory_limit

_NEEDED_TO_START = ("health", "memory", "cpu")
_LIMITS = {"memory": parse_memory_limit, "disk": parse_disk_limit, "cpu": parse_cpu_limit}


class AppSettings(BaseModel, extra="forbid"):
    sidecar: bool | None = None
    health: str | None = None
    swap: Swap | None = None
    sleep: Sleep | None = None
    passive: list[str] | None = None
    block: list[str] | None = None
    replicate: bool | None = None
    confirm_writes: bool | None = None
    warm: bool | None = None
    memory: str | None = None  # a size, or "none"
    disk: str | None = None  # likewise
    cpu: str | float | None = None  # cores, or "none"
    webhook: str | None = None  # an empty one removes it


async def set_app(box: Context, caller: Caller, name: str, settings: AppSettings) -> AppRow:
    if settings.health is not None:
        names.request_path(settings.health)
    changes = settings.model_dump(exclude_none=True)
    changes |= {name: path_globs(changes[name]) for name in ("passive", "block") if name in changes}
    caller.remarks.extend(n if n == "webhook" else f"{n}={value}" for n, value in changes.items())
    changes |= {key: parse(str(changes[key])) for key, parse in _LIMITS.items() if key in changes}
    require_every_box_to_limit(box, changes)
    if (url := changes.pop("webhook", None)) is not None:
        url = url and checked_url(url, box.webhooks.allowed)
        changes["sealed_webhook"] = box.vault.seal(url) if url else None
    before = (await find_app(box, caller, name)).record
    if any(
        changes.get(key, getattr(before, key)) != getattr(before, key) for key in _NEEDED_TO_START
    ):
        for _, instance_id in (await first_to_try(box, ids_of(box, before), []))[:1]:
            await _try_first(box, instance_id, caller, name, changes)
    app = await _commit(box, caller, name, changes)
    if settings.warm is False:
        await forget_templates(box, app.id)
    return await row(box, app)


@at_its_owner
async def _try_first(
    box: Context, instance_id: str, caller: Caller, name: str, changes: dict[str, Any]
) -> None:
    await try_if_working(
        box.instances.find(instance_id),
        lambda declared: replace(declared, app=declared.app.but(**changes)),
        lambda: _commit(box, caller, name, changes),
        "a change of settings",
    )


async def _commit(box: Context, caller: Caller, name: str, changes: dict[str, Any]) -> App:
    return await amend(box, await find_app(box, caller, name), lambda app: app.but(**changes))
