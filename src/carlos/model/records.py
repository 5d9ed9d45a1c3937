"""What members declare, as the catalog stores it.

Records only ever gain fields. A new field needs a default, and a rewrite keeps the fields that
this version does not know.
"""

import hashlib
import json
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from carlos.model.schedules import Cron, Every, Rhythm, grid_offset

# Set on a declaration to have the reconciler remove it. The mark survives a crash of the box.
Deletion = Literal["keep", "purge"]
Scope = Literal["operator", "account", "app", "metrics"]
Sleep = Literal["stop", "suspend"]
Swap = Literal["overlap", "hold"]

_NOTICES_KEPT = 10


class Record(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Declaration(Record):
    id: str
    created_at: float
    generation: int = 1
    deletion: Deletion | None = None


class Configurable(Declaration):
    """An app or an instance. A change to any of these fields replaces its running processes."""

    env: dict[str, str] = {}
    secrets: dict[str, str] = {}  # sealed
    restarts: int = 0

    @property
    def variables_digest(self) -> str:
        variables = json.dumps([self.env, self.secrets], sort_keys=True)
        return hashlib.sha256(variables.encode()).hexdigest()[:16]


class Account(Declaration):
    name: str
    max_apps: int | None = None
    max_instances: int | None = None


class Token(Record):
    """An API token. It is stored under the hash of its secret."""

    id: str
    created_at: float
    name: str
    scope: Scope
    account_id: str
    app_id: str | None = None
    expires_at: float | None = None

    def has_expired(self, now: float) -> bool:
        return self.expires_at is not None and now >= self.expires_at


class Schedule(Record):
    path: str = ""  # to POST to; empty for a command
    command: str | None = None
    env: dict[str, str] = {}  # for the command alone
    every: int | None = None
    cron: str | None = None
    tz: str = "UTC"

    @property
    def action(self) -> str:
        return f"run {self.command}" if self.command else f"POST {self.path}"

    def rhythm(self, host: str) -> Rhythm:
        if self.every is not None:
            return Every(self.every, grid_offset(host))
        assert self.cron is not None
        return Cron(self.cron, self.tz)


class ProjectSettings(Record):
    """What a carlos.toml sets on its app."""

    values: dict[str, Any] = {}  # by their names in App
    env: dict[str, str] = {}
    schedules: dict[str, Schedule] = {}


class Plan(Record):
    """How a directory release is built and run, besides its Procfile lines.

    It is worked out once, when the release is shipped, so that every later build is the same.
    """

    python: str | None = None  # a version such as 3.12; None for the box's own
    packages: list[str] = []  # Python packages that it needs and does not list
    installs_in_build: bool = False  # its build: line adds to its Python environment
    node_install: str | None = None  # the line that installs its Node packages
    manage_py: str | None = None  # of a Django project whose static files the build collects
    workers: list[str] = []  # the lines that run beside `web:`, as `sidecar:` does
    scheduler: str | None = None  # a package that it has, and that keeps time inside its process
    env: dict[str, str] = {}  # a member's variables override these
    database_url: str = "sqlite:///$CARLOS_DB"
    static: dict[str, str] = {}  # folders that the edge serves, by the start of their URLs
    single_page: bool = False  # whether a static site answers unknown paths with its index.html
    # Paths that belong to the instance. That of a folder ends in a slash.
    keep: list[str] = []
    cache: list[str] = []
    named: list[str] = []  # `keep` as carlos.toml has it
    found: list[str] = []  # what the box itself has found to keep
    seeded: list[str] = []  # where a database that comes with the release counts as a seed
    database: str | None = None  # the path in `keep` that leads to $CARLOS_DB

    @property
    def own_paths(self) -> list[str]:
        return [*self.keep, *self.cache]


class Release(Declaration):
    app_id: str
    version: str
    sha256: str
    size: int
    settings: ProjectSettings = ProjectSettings()  # the app gets them when this is promoted
    procfile: dict[str, str] | None = None  # None for an executable
    built_with: str | None = None  # a digest of the app's variables as its `build:` line saw them
    plan: Plan = Plan()

    @property
    def is_planned(self) -> bool:
        """Whether its first build has ended."""
        return bool(self.procfile or self.plan.static)

    @property
    def is_static(self) -> bool:
        """Whether it is a site that has no process."""
        return bool(self.plan.static) and "web" not in (self.procfile or ())

    @property
    def static(self) -> dict[str, str]:
        return self.plan.static

    @property
    def single_page(self) -> bool:
        return self.plan.single_page

    @property
    def is_directory(self) -> bool:
        return self.procfile is not None

    @property
    def migration(self) -> str | None:
        return (self.procfile or {}).get("release")

    def has_stale_build(self, app: Configurable) -> bool:
        reads_variables = "build" in (self.procfile or ()) or self.plan.manage_py
        return bool(reads_variables) and self.built_with != app.variables_digest


class PastMigration(Record):
    """A replaced release whose `release:` line differs from its successor's.

    An instance that slept through it runs that line before the later ones.
    """

    release: Release
    replaced_at: float


class Pin(Record):
    """A release that an instance runs in place of its app's."""

    release: Release
    past_migrations: list[PastMigration] = []  # in place of the app's


class RolloutStop(Record):
    """Why a release was withdrawn from the instances that had yet to take it."""

    release_id: str
    at: float
    reason: str
    failed: list[str]  # instances, by id


class Rollout(Record):
    """The change to an app's release, which stops if too many instances fail on it."""

    release_id: str  # the app's, unless a box that knows no rollouts has changed that since
    began: float
    excused: list[str] = []  # instances whose failure is no news, by id
    stop: RolloutStop | None = None
    # While there is a stop, an instance that has answered on one of these stays on it.
    stopped_releases: list[Pin] = []


class App(Configurable):
    account_id: str
    name: str
    release_id: str | None = None
    earlier_releases: list[str] = []  # for rollback, oldest first
    swap: Swap = "overlap"
    sleep: Sleep = "stop"
    passive: list[str] = []
    block: list[str] = []
    sidecar: bool = False
    health: str = "/"
    schedules: dict[str, Schedule] = {}
    paused: list[str] = []  # schedules; apart from them, so that no change of one resumes it
    project_settings: ProjectSettings = ProjectSettings()  # as they were last applied
    past_migrations: list[PastMigration] = []  # oldest first
    replicate: bool = True
    confirm_writes: bool | None = None  # None: wherever the store is not on the box's own disk
    warm: bool = False
    memory: int | None = None  # the limit, in bytes
    disk: int | None = None  # likewise
    cpu: float | None = None  # in cores
    sealed_webhook: str | None = None  # such URLs often hold a secret
    # From 2 an app gets DATABASE_URL, and its writable paths are found. Either could switch an
    # older app to another database.
    contract: int = 1
    rollout: Rollout | None = None

    @property
    def active_schedules(self) -> dict[str, Schedule]:
        if not self.paused:
            return self.schedules
        return {name: one for name, one in self.schedules.items() if name not in self.paused}

    def with_schedules(self, schedules: dict[str, Schedule]) -> Self:
        removed = self.schedules.keys() - schedules.keys()  # a pinned release may have the others
        paused = [name for name in self.paused if name not in removed]
        return self.but(schedules=schedules, paused=paused)

    @property
    def current_rollout(self) -> Rollout | None:
        return self.rollout if self.rollout and self.rollout.release_id == self.release_id else None

    @property
    def rollout_stop(self) -> RolloutStop | None:
        return rollout.stop if (rollout := self.current_rollout) else None


class Tenure(Record):
    """The time for which an account had an app. It outlives the app, for usage and bills."""

    id: str
    name: str
    began: float
    ended: float

    @classmethod
    def of(cls, app: App, until: float) -> Self:
        return cls(id=app.id, name=app.name, began=app.created_at, ended=until)


class Origin(Record):
    """What a copy was made from, and what it was allowed."""

    id: str
    host: str
    at: str | None  # the time as it was asked for
    moment: str  # that of the data, in RFC 3339
    passed_over: str | None
    damaged: list[str] = []  # the databases that were damaged at that moment
    with_secrets: bool
    with_schedules: bool
    data_began: float


class InstanceRecord(Configurable):
    app_id: str
    host: str
    domains: list[str] = []  # its other names
    hibernate: bool = True
    sealed_admin_token: str
    sealed_instance_key: str
    key_lost: bool = False  # the box was recovered without the key that sealed those two
    deleted_at: float | None = None  # of one whose data was kept
    origin: Origin | None = None  # of a copy
    expires_at: float | None = None  # when a copy is deleted, with its data
    pin: Pin | None = None

    @property
    def gets_apps_secrets(self) -> bool:
        return self.origin is None or self.origin.with_secrets

    @property
    def gets_timers(self) -> bool:
        """Whether it has schedules, one-shot timers and a next-due time."""
        return self.origin is None or self.origin.with_schedules

    @property
    def data_began(self) -> float:
        """Its data may lack the migration of any release that was replaced after this time."""
        return self.origin.data_began if self.origin else self.created_at

    def scopes(self, app: App) -> list[Configurable]:
        """Where its variables come from. The later scope overrides the earlier."""
        return [app if self.gets_apps_secrets else app.but(secrets={}), self]

    @property
    def hosts(self) -> list[str]:
        return [self.host, *self.domains]


class OneShot(Record):
    """A timer that the app set on its control socket. `id` is new each time it is set."""

    id: str
    at: float
    path: str


class Name(Record):
    """An index entry that keeps a name unique and leads to its declaration's key."""

    key: str


class HeldName(Record):
    """A host name that an account has given up. Its DNS may still lead here."""

    account_id: str
    since: float


class Observed(Record):
    """The generation of a declaration that the box has acted on."""

    generation: int
    error: str | None = None  # what kept it from finishing


class FailedChange(Record):
    """A change that one instance failed to take, and does not try again unasked."""

    signature: str  # of the run spec that failed
    instead: str  # the signature of the run spec that the instance went back to
    reason: str
    output: str

    def holds(self, wanted: str, running: str) -> bool:
        return (self.signature, self.instead) == (wanted, running)


class FailedStart(Record):
    reason: str
    output: str


class LastGood(Record):
    """The last release that worked on an instance, and any change that has failed there since."""

    release: Release | None = None  # the last that answered on this instance
    setback: FailedChange | None = None
    failed_start: FailedStart | None = None  # it left nothing serving, and none has answered since
    healthy_path: str | None = None  # the path of its last probe, unless the answer was 400


class Identity(Record):
    """The identity of a box in its store. A recovery keeps the id and raises the epoch."""

    id: str
    epoch: int = 1


class Notice(Record):
    at: float
    text: str


class Drill(Record):
    at: float
    snapshot: int | None
    checked_copy: bool
    problems: list[str]


class Replica(Record):
    """What Litestream has shipped of an instance's database, in one awake period."""

    name: str
    after: int  # it is known to be no older than the snapshots up to this number
    about: dict[str, str] = {}  # as in a snapshot
    until: float | None = None  # a takeover; what was shipped later does not count

    @property
    def epoch(self) -> int:
        return int(self.name.partition("_")[0])


class NextDue(Record):
    at: float


class DataStatus(Record):
    """What must be known of an instance's data even if its directory is lost."""

    epoch: int = 1
    holds_data: bool = False
    databases: list[str] = []
    dropped: bool = False  # there is no local copy, and none is expected
    stored: str | None = None  # the name of the newest snapshot in the store
    number: int = 0  # the highest that a stored snapshot has had
    drill_due: float | None = None
    drill: Drill | None = None
    notices: list[Notice] = []
    replica: Replica | None = None
    # An epoch that a takeover ended, and its last number. Anything later is a lost box's.
    cutoffs: list[tuple[int, int]] = []
    log_cutoffs: list[tuple[int, int]] = []  # the same, with the moment of its log's last entry
    last_entry: int = 0  # the log reaches at least this moment, so a shorter one has lost its end
    # The epoch and time of a takeover from a box that may have been unable to name its replica.
    unsearched: tuple[int, float] | None = None
    log_is_ahead: bool = False  # there is no local copy, and the log has more than any snapshot
    confirmed_epoch: int | None = None  # while this is `epoch`, the store has all that was answered
    spared: list[str] = []  # replicas that were never used, and are not erased

    def with_notice(self, notice: Notice) -> Self:
        return self.but(notices=[*self.notices, notice][-_NOTICES_KEPT:])
