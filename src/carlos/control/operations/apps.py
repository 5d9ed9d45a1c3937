"""Apps: list, create and set."""

from urllib.parse import urlsplit

from pydantic import BaseModel

from carlos.base.files import new_id
from carlos.control.context import Caller, Context, Listing, find_app
from carlos.control.operations import bounds
from carlos.control.remote_calls import on_every_box
from carlos.db.catalog import keys
from carlos.db.catalog.interface import ABSENT, Stored, list_all, load
from carlos.model import names
from carlos.model.records import App, Name, Release, Sleep, Swap
from carlos.model.times import format_time
from carlos.model.warmth import TemplateStatus


class AppRow(BaseModel):
    name: str
    id: str
    version: str | None
    instances: int
    schedules: list[str]
    sidecar: bool
    health: str
    swap: Swap
    sleep: Sleep
    passive: list[str]
    block: list[str]
    webhook: str | None  # its host alone
    replicate: bool
    confirm_writes: bool | None  # None: wherever the store is not on the box's own disk
    warm: bool
    template: TemplateStatus | None
    memory: int | None
    memory_enforced: bool
    disk: int | None
    cpu: float | None
    cpu_enforced: bool
    created_at: str
    from_file: list[str]  # the settings that its carlos.toml names


async def list_apps(box: Context, caller: Caller, after: str, limit: int) -> Listing[AppRow]:
    if caller.token.app_id:  # a page's cursor would name the others
        own = await load(box.catalog, keys.app(caller.token.app_id), App)
        return Listing(items=[await row(box, own.record)] if own else [])
    prefix = keys.app_name(caller.account.id)
    page = await box.catalog.page(prefix, after=prefix + after, limit=limit)
    rows = []
    for entry in page.entries:
        if app := await load(box.catalog, Stored.of(entry, Name).record.key, App):
            rows.append(await row(box, app.record))
    return Listing(items=rows, next=page.cursor(prefix))


async def ensure_app(box: Context, caller: Caller, name: str) -> Stored[App]:
    account_id = caller.account.id
    app = App(
        id=new_id(), created_at=box.clock.utc(), account_id=account_id, name=names.app_name(name)
    )
    if not box.instances.effects.has_older_box:  # which would not give it DATABASE_URL
        app = app.but(contract=2)
    name_key = keys.app_name(account_id, name)
    while not (caller.token.app_id or await box.catalog.get(name_key)):
        conditions, puts = await bounds.room_for(box, account_id, "apps")
        await box.catalog.commit(
            conditions={name_key: ABSENT, **conditions},
            puts={keys.app(app.id): app, name_key: Name(key=keys.app(app.id)), **puts},
        )
    return await find_app(box, caller, name)


@on_every_box
async def forget_templates(box: Context, app_id: str) -> None:
    box.runtime.forget_templates(app_id)


async def row(box: Context, app: App) -> AppRow:
    release = await load(box.catalog, keys.release(app.id, app.release_id or ""), Release)
    return AppRow(
        name=app.name,
        id=app.id,
        version=release.record.version if release else None,
        instances=len((await list_all(box.catalog, keys.instance(app.id))).entries),
        schedules=sorted(app.schedules),
        sidecar=app.sidecar,
        health=app.health,
        swap=app.swap,
        sleep=app.sleep,
        passive=app.passive,
        block=app.block,
        replicate=app.replicate,
        confirm_writes=app.confirm_writes,
        warm=app.warm,
        template=await box.runtime.template_of(app) if app.warm else None,
        memory=app.memory,
        memory_enforced=box.runtime.limits_memory,
        disk=app.disk,
        cpu=app.cpu,
        cpu_enforced=box.runtime.limits_cpu,
        webhook=_host_of_webhook(box, app),
        created_at=format_time(app.created_at),
        from_file=[name.removeprefix("sealed_") for name in app.project_settings.values],
    )


def _host_of_webhook(box: Context, app: App) -> str | None:
    sealed = app.sealed_webhook
    return (
        urlsplit(box.vault.unseal(sealed)).hostname if sealed and box.vault.opens(sealed) else None
    )
