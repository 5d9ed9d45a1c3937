"""Changing the settings that an app and an instance both have."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from carlos.control.context import Caller, Context, find_app, find_instance, ids_of
from carlos.db.catalog.interface import Stored
from carlos.model import names
from carlos.model.records import Configurable

C = TypeVar("C", bound=Configurable)


async def find_scope(
    box: Context, caller: Caller, app_name: str, host: str | None
) -> tuple[Stored[Any], list[str]]:
    """The app's declaration or, with a host, that instance's, and the ids of those it governs."""
    app = await find_app(box, caller, app_name)
    if host is None:
        return app, ids_of(box, app.record)
    _, instance = await find_instance(box, caller, host, app_name)
    return instance, [instance.record.id]


class Variables(BaseModel):
    """A change of variables. Its secrets are sealed once, so it gives the same result each time."""

    env: dict[str, str] = {}
    secrets: dict[str, str] = {}
    unset: list[str] = []

    @classmethod
    def sealed(
        cls,
        box: Context,
        scope: Configurable,
        env: Mapping[str, str],
        secrets: Mapping[str, str],
        unset: Collection[str] = (),
    ) -> "Variables":
        """Build a change, with its secrets sealed. Raises BadInput if the scope cannot take it."""
        names.environment(secrets, secret=True)
        sealed = {
            name: box.vault.reseal(secrets[name], scope.secrets.get(name)) for name in secrets
        }
        change = cls(env=names.environment(env), secrets=sealed, unset=list(unset))
        after = change.applied_to(scope)
        names.require_room(
            sum(len(f"{name}={value}".encode()) for name, value in after.env.items())
            + sum(len(name) + 1 + box.vault.size_of(one) for name, one in after.secrets.items())
        )
        return change

    @property
    def names(self) -> set[str]:
        return {*self.env, *self.secrets, *self.unset}

    def applied_to(self, scope: C) -> C:
        """The scope with this change. A name is a variable or a secret, and never both."""
        leaving = self.names
        env = {name: value for name, value in scope.env.items() if name not in leaving}
        secrets = {name: sealed for name, sealed in scope.secrets.items() if name not in leaving}
        env |= {name: value for name, value in self.env.items() if name not in self.secrets}
        return scope.but(env=env, secrets=secrets | self.secrets)

    def undone_for(self, before: Configurable) -> "Variables":
        changed = self.names
        return Variables(
            env={name: value for name, value in before.env.items() if name in changed},
            secrets={name: sealed for name, sealed in before.secrets.items() if name in changed},
            unset=sorted(changed),
        )
