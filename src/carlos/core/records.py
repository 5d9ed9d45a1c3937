"""What members declare, as the catalog stores it.

Records only ever gain fields. A new field needs a default, and a rewrite keeps the fields that
this version does not know.
"""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from carlos.core.cron import Cron
from carlos.core.schedules import Every, Rhythm, grid_offset

# Set on a declaration to have the converger take it down, which survives a crash of the box.
Deletion = Literal["keep", "purge"]


class Record(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Declaration(Record):
    id: str
    created_at: float
    generation: int = 1
    deletion: Deletion | None = None


class Account(Declaration):
    name: str


class Schedule(Record):
    path: str
    every: int | None = None
    cron: str | None = None
    tz: str = "UTC"

    def rhythm(self, host: str) -> Rhythm:
        if self.every is not None:
            return Every(self.every, grid_offset(host))
        assert self.cron is not None
        return Cron(self.cron, self.tz)


class App(Declaration):
    account_id: str
    name: str
    release_id: str | None = None
    sidecar: bool = False
    health: str = "/"
    schedules: dict[str, Schedule] = {}


class Release(Declaration):
    app_id: str
    version: str
    sha256: str
    size: int


class InstanceRecord(Declaration):
    app_id: str
    host: str
    env: dict[str, str] = {}
    hibernate: bool = True
    sealed_admin_token: str
    sealed_instance_key: str


class OneShot(Record):
    """A timer that the app set on its control socket. `id` is new each time it is set."""

    id: str
    at: float
    path: str


class Name(Record):
    """An index entry that keeps a name unique and leads to its declaration's key."""

    key: str


class Observed(Record):
    """The generation of a declaration that the box has acted on."""

    generation: int
    error: str | None = None  # what kept it from finishing
