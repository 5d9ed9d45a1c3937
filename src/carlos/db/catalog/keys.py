"""The catalog's keys. The reconciler watches DECLARED and nothing else."""

from carlos.model.timers import TimerKey

BOX = "box"
PRICES = "prices"
STATUS = "status/"
DECLARED = "declared/"
APPS = f"{DECLARED}apps/"
RELEASES = f"{DECLARED}releases/"
INSTANCES = f"{DECLARED}instances/"
TIMER_STATUSES = f"{STATUS}timers/"
ONE_SHOTS = "once/"
FLEET = "fleet/"
FLEET_SETTINGS = f"{FLEET}charter"


def account(account_id: str = "") -> str:
    return f"{DECLARED}accounts/{account_id}"


def app(app_id: str) -> str:
    return f"{APPS}{app_id}"


# With the last part left out, a key is the prefix of all its kind.
def release(app_id: str, release_id: str = "") -> str:
    return f"{RELEASES}{app_id}/{release_id}"


def instance(app_id: str, instance_id: str = "") -> str:
    return f"{INSTANCES}{app_id}/{instance_id}"


def account_name(name: str) -> str:
    return f"names/accounts/{name}"


def app_name(account_id: str, name: str = "") -> str:
    return f"names/apps/{account_id}/{name}"


def version_name(app_id: str, version: str = "") -> str:
    return f"names/versions/{app_id}/{version}"


def host_name(host: str) -> str:
    return f"names/hosts/{host}"


def held_name(host: str = "") -> str:
    return f"names/held/{host}"


def zone_name(zone: str) -> str:
    """The key that leads to an instance that has, or had, a name in this zone."""
    return f"names/zones/{zone}"


def one_shot(instance_id: str, name: str = "") -> str:
    return f"{ONE_SHOTS}{instance_id}/{name}"


def kept(instance_id: str = "") -> str:
    """The key of a deleted instance whose data is kept."""
    return f"kept/{instance_id}"


def token(digest: str = "") -> str:
    return f"tokens/{digest}"


def tenure(account_id: str, app_id: str = "") -> str:
    return f"tenures/{account_id}/{app_id}"


def imported_prices(account_id: str) -> str:
    return f"imported-prices/{account_id}"


def purged(instance_id: str = "") -> str:
    """The key of a purged instance whose snapshots have yet to be erased from the store."""
    return f"purged/{instance_id}"


def data(instance_id: str = "") -> str:
    return f"{STATUS}data/{instance_id}"


def last_good(instance_id: str = "") -> str:
    return f"{STATUS}standing/{instance_id}"


def next_due(instance_id: str) -> str:
    return f"{STATUS}next-due/{instance_id}"


def observed(declaration_id: str = "") -> str:
    return f"{STATUS}observed/{declaration_id}"


def imported(declaration_id: str) -> str:
    return f"{STATUS}imported/{declaration_id}"


def timer_statuses(instance_id: str) -> str:
    return f"{TIMER_STATUSES}{instance_id}/"


def timer_status(timer: TimerKey) -> str:
    return f"{timer_statuses(timer.instance_id)}{timer.kind}/{timer.name}"


def box_record(name: str = "") -> str:
    return f"{FLEET}boxes/{name}"


def presence(name: str = "") -> str:
    return f"{FLEET}present/{name}"


def owner(instance_id: str = "") -> str:
    return f"{FLEET}owners/{instance_id}"


def saved_meter(disk: str = "") -> str:
    return f"{FLEET}meters/{disk}"
