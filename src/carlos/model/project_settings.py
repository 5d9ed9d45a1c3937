"""Applies the settings that a release brings in its carlos.toml, and says what that changes."""

import json
from typing import Any

from carlos.model.records import App, ProjectSettings, Schedule
from carlos.model.sizes import format_size


def applied(app: App, settings: ProjectSettings) -> App:
    """The app with these settings, and without those that only an earlier file named.

    A secret is never replaced, as it could not be brought back.
    """
    earlier = app.project_settings
    known = App.model_fields.keys()  # a newer box may have shipped the release
    values = {name: App.model_fields[name].default for name in earlier.values.keys() & known}
    env = _without(app.env, earlier.env) | _without(settings.env, app.secrets)
    schedules = _without(app.schedules, earlier.schedules) | settings.schedules
    app = app.with_schedules(schedules)
    return app.but(**values | settings.values, env=env, project_settings=settings)


def changes(before: App, after: App) -> list[str]:
    """A line for each setting that a release has changed."""
    named = {*before.project_settings.values, *after.project_settings.values}
    old, new = _in_words(before, named), _in_words(after, named)
    return [
        _change(name, old.get(name), new.get(name))
        for name in sorted(old | new)
        if old.get(name) != new.get(name)
    ]


def _change(name: str, old: str | None, new: str | None) -> str:
    if name == "sealed_webhook":  # its URL may hold a secret
        return f"webhook is {'set' if new else 'removed'}"
    if new is None:
        return f"{name} is removed (it was {old})"
    return f"{name} = {new}" + (f" (it was {old})" if old else "")


def _in_words(app: App, named: set[str]) -> dict[str, str]:
    values: dict[str, Any] = {name: getattr(app, name, None) for name in named}
    values |= {f"env.{name}": value for name, value in app.env.items()}
    values |= {f"schedules.{name}": value for name, value in app.schedules.items()}
    return {name: _shown(name, value) for name, value in values.items() if value not in (None, [])}


def _shown(name: str, value: Any) -> str:
    if isinstance(value, Schedule):
        return f"{value.action}, {value.rhythm('')}"
    return (
        format_size(value) if name in ("memory", "disk") else json.dumps(value, ensure_ascii=False)
    )


def _without(table: dict[str, Any], names: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name not in names}
