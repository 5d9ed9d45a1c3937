"""The most apps and instances that the operator lets an account have."""

from typing import Literal

from carlos.control.context import Context
from carlos.db.catalog import keys
from carlos.db.catalog.interface import list_all, load, load_all
from carlos.model.errors import Conflict
from carlos.model.records import Account, Name, Record


async def room_for(
    box: Context, account_id: str, kind: Literal["apps", "instances"]
) -> tuple[dict[str, int], dict[str, Record]]:
    """Raise Conflict unless the account may have one more.

    Returns the conditions and puts for the commit that adds it. They rewrite the account, so that
    two such commits cannot both take the last place.
    """
    stored = await load(box.catalog, keys.account(account_id), Account)
    assert stored is not None
    account = stored.record
    if (most := account.max_apps if kind == "apps" else account.max_instances) is None:
        return {}, {}
    apps = await load_all(box.catalog, keys.app_name(account_id), Name)
    count = len(apps)
    if kind == "instances":
        prefixes = (keys.instance(app.record.key.removeprefix(keys.APPS)) for app in apps)
        count = sum([len((await list_all(box.catalog, one)).entries) for one in prefixes])
    if count >= most:
        raise Conflict(
            f"the account {account.name} has reached its limit on {kind}, which is {most}",
            f"delete one, or ask the operator for `carlos accounts set --max-{kind}`",
        )
    return stored.unchanged, {stored.key: account}
