"""Restore and import: the new data is built first, and the old is saved before it gives way."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from carlos.core.errors import BadInput, CarlosError
from carlos.core.snapshots import Occasion, Snapshot
from carlos.journal import DATA_RESTORED, EventKind
from carlos.snapshots import Damaged, accept, copy_tree, restore, verify
from carlos.storage.custody import Custody, NoGoodCopy
from carlos.storage.holding import Holding, Services
from carlos.storage.local import Label
from carlos.storage.saver import Saver
from carlos.storage.uploader import Uploader
from carlos.system import files
from carlos.system.helpers import Lane
from carlos.system.tasks import in_thread

Stop = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class Replaced:
    before: Snapshot | None  # restoring this undoes it
    set_aside: bool  # no sound snapshot holds the old data


class Replacer:
    def __init__(
        self,
        services: Services,
        custody: Custody,
        saver: Saver,
        uploader: Uploader,
        note_unsaved: Callable[[Holding], None],
    ) -> None:
        self._services = services
        self._custody = custody
        self._saver = saver
        self._uploader = uploader
        self._note_unsaved = note_unsaved

    async def restore(self, holding: Holding, snapshot: Snapshot, stop: Stop) -> Replaced:
        with self._services.workspace() as built:
            async with holding.transferring:
                restored = await self._services.helpers.run(
                    Lane.URGENT, restore, holding.series, snapshot, built / "data"
                )
            label = Label(contents=restored.contents, about=restored.about)
            replaced = await self._swap_in(holding, built, label, Occasion.BEFORE_RESTORE, stop)
        await self._announce(holding, f"restored {snapshot}", Occasion.RESTORED)
        return replaced

    async def take_in(
        self, holding: Holding, upload: Path, stop: Stop, migrated: list[str], *, is_archive: bool
    ) -> Replaced:
        """A lone database takes the place of the instance's own; its other files stay.

        The releases in `migrated` count as having run their `release:` lines on the new data.
        """
        with self._services.workspace() as built:
            try:
                contents = await self._services.helpers.run(
                    Lane.URGENT, accept, upload, built / "data", is_archive=is_archive
                )
            except Damaged as error:
                raise BadInput(error.message, "the instance's data is as it was") from None
            replaced = await self._swap_in(
                holding,
                built,
                Label(
                    contents=contents, about={"migrated": " ".join(migrated)} if migrated else {}
                ),
                Occasion.BEFORE_IMPORT,
                stop,
                keep_others=not is_archive,
            )
        await self._announce(holding, "imported new data", Occasion.IMPORTED)
        return replaced

    async def _swap_in(
        self,
        holding: Holding,
        built: Path,
        label: Label,
        occasion: Occasion,
        stop: Stop,
        *,
        keep_others: bool = False,
    ) -> Replaced:
        async with holding.ahead_of_chores():
            if holding.running:
                await stop()
            if keep_others and not (await in_thread(holding.local.look)).survey.has_files:
                with suppress(NoGoodCopy):
                    await self._custody.sound_copy(holding)
            before = notice = None
            try:
                (before,) = await self._saver.park(holding, occasion)
            except Damaged as error:
                notice = f"the data was replaced after {error}"
            else:
                await self._uploader.send(holding)
            if keep_others:
                old, new = holding.local.paths.data, built / "data"
                await self._services.helpers.run(
                    Lane.URGENT, copy_tree, old, new, without_database=True
                )
            self._note_unsaved(holding)
            aside = await self._custody.replace(holding, built, label, notice)
            holding.version = None
            holding.cancel_chores()  # the park that the stop asked for was of the old data
        if aside and before:
            return await self._discard_if_saved(holding, aside, before)
        return Replaced(before, set_aside=aside is not None)

    async def _discard_if_saved(self, holding: Holding, aside: Path, before: Snapshot) -> Replaced:
        """The snapshot builds on chunks that were stored long ago, so it is read back first."""
        try:
            await self._services.helpers.run(Lane.URGENT, verify, holding.series, before)
        except CarlosError as error:
            text = f"the replaced files are kept in {aside}, as {error.message}"
            await holding.notify(text, self._services.clock.utc())
            return Replaced(None, set_aside=True)
        await in_thread(files.remove_tree, aside)
        files.remove_if_empty(aside.parent)
        return Replaced(before, set_aside=False)

    async def _announce(self, holding: Holding, message: str, occasion: Occasion) -> None:
        news = DATA_RESTORED if occasion is Occasion.RESTORED else None
        self._services.journal.record(holding.record, EventKind.DATA, message=message, news=news)
        try:
            await self._saver.save(holding, occasion)
            await self._uploader.send(holding)
        except (CarlosError, OSError) as error:  # the command has done its work all the same
            holding.complain(f"the new data is not saved yet: {error}")
