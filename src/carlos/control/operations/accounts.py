"""Accounts, their tokens, and what was done in them."""

from collections import Counter, defaultdict
from heapq import merge
from math import inf

from pydantic import BaseModel, Field

from carlos.base.files import new_id
from carlos.base.home import using_reserve
from carlos.control.context import Caller, Context, Listing, create_named, find_app, named
from carlos.control.remote_calls import on_every_box
from carlos.db.catalog import keys
from carlos.db.catalog.interface import Stored, load, load_all
from carlos.db.journal.audit import Act
from carlos.model import names
from carlos.model.errors import BadInput, Conflict, NotFound
from carlos.model.lifecycle import State
from carlos.model.records import Account, App, Scope, Token
from carlos.model.times import DAY, format_time, parse_duration, parse_moment

MAX_TOKENS = 100
_OF_THE_BOX = ("operator", "metrics")


class AccountSettings(BaseModel, extra="forbid"):
    name: str


class AccountLimits(BaseModel, extra="forbid"):
    """A null removes a limit."""

    max_apps: int | None = Field(None, ge=0, le=10**9)
    max_instances: int | None = Field(None, ge=0, le=10**9)


class AccountRow(BaseModel):
    name: str
    id: str
    created_at: str
    instances: int
    awake: int
    failed: int
    max_apps: int | None
    max_instances: int | None


class TokenSettings(BaseModel, extra="forbid"):
    name: str = ""
    app: str | None = None
    scope: Scope | None = None  # by default "app" if one is named, or else "account"
    expires: str | None = None  # a duration


class TokenRow(BaseModel):
    id: str
    name: str
    scope: Scope
    account: str
    app: str | None
    created_at: str
    expires_at: str | None


class NewToken(TokenRow):
    token: str  # it is never shown again


class AuditRow(BaseModel):
    at: str
    account: str
    token: str
    token_name: str
    client: str
    action: str
    detail: str
    outcome: str


async def add_account(box: Context, name: str) -> Account | None:
    """Create an account. Returns None if its name is taken."""
    account = Account(id=new_id(), created_at=box.clock.utc(), name=names.account_name(name))
    is_new = await create_named(box, keys.account_name(name), keys.account(account.id), account)
    return account if is_new else None


async def create_account(box: Context, caller: Caller, settings: AccountSettings) -> AccountRow:
    caller.require_operator()
    because = f"{names.account_name(settings.name)} would be a second account"
    await require_isolation(box, because)
    if (account := await add_account(box, settings.name)) is None:
        raise Conflict(f"there is already an account named {settings.name!r}")
    caller.remarks.append(account.name)
    return _account_row(account, Counter())


async def require_isolation(box: Context, because: str) -> None:
    if box.instances.effects.has_older_box:  # which lacks the call, and is checked at its upgrade
        box.runtime.require_isolation(because)
    else:
        await _require_isolation(box, because)


@on_every_box
async def _require_isolation(box: Context, because: str) -> None:
    box.runtime.require_isolation(f"{because} on {box.fleet.me.name}" if box.fleet else because)


async def set_account(box: Context, caller: Caller, name: str, limits: AccountLimits) -> AccountRow:
    caller.require_operator()
    changes = limits.model_dump(exclude_unset=True)
    if box.instances.effects.has_older_box:
        raise Conflict("an older box in this fleet cannot limit an account", "upgrade it first")
    while stored := await named(box, keys.account_name(names.account_name(name)), Account):
        account = stored.record.but(**changes)
        if await box.catalog.commit(conditions=stored.unchanged, puts={stored.key: account}):
            caller.owners.append(account)
            caller.remarks.extend(f"{key}={value}" for key, value in changes.items())
            return next(row for row in (await list_accounts(box, caller)).items if row.name == name)
    raise NotFound(f"no account named {name!r}", "see `carlos accounts list`")


async def list_accounts(box: Context, caller: Caller) -> Listing[AccountRow]:
    caller.require_operator()
    accounts = (stored.record for stored in await load_all(box.catalog, keys.account(), Account))
    states: dict[str, Counter[State]] = defaultdict(Counter)
    for counted in await _states(box):
        for account_id, state, count in counted:
            states[account_id][state] += count
    rows = (_account_row(account, states[account.id]) for account in accounts)
    return Listing(items=sorted(rows, key=lambda row: row.name))


@on_every_box
async def _states(box: Context) -> list[tuple[str, State, int]]:
    pairs = (
        (one.declared.app.account_id, one.state.shown) for one in box.instances.living.values()
    )
    return [(*pair, count) for pair, count in Counter(pairs).items()]


async def create_token(box: Context, caller: Caller, settings: TokenSettings) -> NewToken:
    scope = settings.scope or ("account" if settings.app is None else "app")
    if (scope == "app") != (settings.app is not None):
        raise BadInput("a token is for one app, an account, the operator or metrics; choose one")
    if scope in _OF_THE_BOX:
        caller.require_operator()
        if caller.account.name != names.OPERATOR:
            raise BadInput(f"a token for the {scope} belongs to no member's account")
    app = None if settings.app is None else (await find_app(box, caller, settings.app)).record
    now, expires_at = box.clock.utc(), caller.token.expires_at
    if settings.expires is not None:
        lifetime = parse_duration(settings.expires, longest=3650 * DAY)
        expires_at = min(now + lifetime, expires_at or inf)
    if expires_at and box.instances.effects.has_older_box:
        raise Conflict("on an older box in this fleet it would never expire", "upgrade that first")
    everyones = await load_all(box.catalog, keys.token(), Token)
    held = [each for each in everyones if each.record.account_id == caller.account.id]
    if expired := [each.key for each in held if each.record.has_expired(now)]:
        await box.catalog.commit(deletes=expired)
    if len(held) - len(expired) >= MAX_TOKENS:
        raise Conflict(f"{caller.account.name} already has {MAX_TOKENS} tokens", "revoke one first")
    token = Token(
        id=new_id(),
        created_at=now,
        expires_at=expires_at,
        name=names.label(settings.name),
        scope=scope,
        account_id=caller.account.id,
        app_id=app.id if app else None,
    )
    caller.remarks.append(f"{token.id} for {f'app {app.name}' if app else scope}")
    return NewToken(**dict(await token_row(box, token)), token=await box.keyring.add(token))


async def list_tokens(box: Context, caller: Caller) -> Listing[TokenRow]:
    tokens = sorted(
        (each.record for each in await _tokens(box, caller)), key=lambda t: t.created_at
    )
    return Listing(items=[await token_row(box, token) for token in tokens])


async def revoke_token(box: Context, caller: Caller, token_id: str) -> None:
    for stored in await _tokens(box, caller):
        if stored.record.id == token_id:
            if owner := await load(box.catalog, keys.account(stored.record.account_id), Account):
                caller.owners.append(owner.record)
            with using_reserve(box.layout):
                return await box.keyring.revoke(stored)
    raise NotFound("no token has that id", "see `carlos tokens list`")


async def list_audit(
    box: Context, caller: Caller, since: str | None, limit: int
) -> Listing[AuditRow]:
    """The newest `limit` entries of the audit log, oldest first."""
    start = 0 if since is None else parse_moment(since, box.clock.utc())
    asked = None if caller.oversees_all else caller.account.id, start, limit
    of_each_box = await _acts(box, *asked)
    if box.meters:
        heard = {(act.at, act.token) for acts in of_each_box for act in acts}
        for saved in await box.meters.acts_of_absent(*asked):  # a box may have left just now
            of_each_box.append([act for act in saved if (act.at, act.token) not in heard])
    acts = list(merge(*of_each_box, key=lambda act: -act.at))[:limit]
    rows = (AuditRow(**act._asdict() | {"at": format_time(act.at)}) for act in reversed(acts))
    return Listing(items=list(rows))


@on_every_box
async def _acts(box: Context, account_id: str | None, start: float, limit: int) -> list[Act]:
    return await box.audit.latest(account_id, start, limit)


async def token_row(box: Context, token: Token) -> TokenRow:
    account = await load(box.catalog, keys.account(token.account_id), Account)
    app = await load(box.catalog, keys.app(token.app_id or ""), App)
    return TokenRow(
        id=token.id,
        name=token.name,
        scope=token.scope,
        account=account.record.name if account else names.OPERATOR,
        app=app.record.name if app else None,
        created_at=format_time(token.created_at),
        expires_at=format_time(token.expires_at) if token.expires_at else None,
    )


async def _tokens(box: Context, caller: Caller) -> list[Stored[Token]]:
    return [
        stored
        for stored in await load_all(box.catalog, keys.token(), Token)
        if caller.oversees_all
        or (
            stored.record.account_id == caller.account.id and stored.record.scope not in _OF_THE_BOX
        )
    ]


def _account_row(account: Account, states: Counter[State]) -> AccountRow:
    return AccountRow(
        name=account.name,
        id=account.id,
        created_at=format_time(account.created_at),
        instances=states.total(),
        awake=states[State.AWAKE],
        failed=states[State.FAILED],
        max_apps=account.max_apps,
        max_instances=account.max_instances,
    )
