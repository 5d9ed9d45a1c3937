"""A plan in the few lines that `deploy` prints."""

from collections.abc import Iterable, Mapping

from carlos.model.own_paths import covers, keep_line
from carlos.model.records import Plan
from carlos.runtime.detection.planning import Planned

_MOST_LINES = 20


def of_processes(planned: Planned) -> list[str]:
    warnings = [f"warning: {warning}" for warning in planned.warnings]
    if planned.kind is None:
        return warnings
    names = ("build", "release", "web", *planned.plan.workers)
    lines = (_line(name, planned.processes.get(name)) for name in names)
    return [f"found {planned.kind}", *filter(None, lines), *warnings]


def of_paths(plan: Plan, databases: Iterable[str], seeds: Mapping[str, str]) -> list[str]:
    """The paths in a plan, and what becomes of the files that the release has at or beside them.

    `seeds` has one such file for each path that the box has chosen to keep.
    """
    keep = (f"{path} (as $CARLOS_DB)" if path == plan.database else path for path in plan.keep)
    static = (f"{prefix} from {folder}" for prefix, folder in plan.static.items())
    parts = {"static": static, "keep": keep, "cache": plan.cache}
    lines = [_line(name, ", ".join(values)) for name, values in parts.items()]
    for path in databases:
        named = f"{keep_line(plan, path)} in carlos.toml"
        if not covers(plan.own_paths, path):
            lines.append(
                f"warning: {path} will be read-only, and shared by all instances; with {named}, "
                "each gets its own copy"
            )
        elif not covers(plan.seeded, path):
            lines.append(f"your own {path} is not used; to start instances from it, put {named}")
    lines += [
        f"warning: {seed} belongs to the instance, so no deploy changes it there; if {path} is "
        f"not the app's data, put {keep_line(plan, f'!{path}')} in carlos.toml"
        for path, seed in seeds.items()
    ]
    return list(filter(None, lines))[:_MOST_LINES]


def of_dropped(plan: Plan, last: Plan) -> list[str]:
    """A warning for each path that has left `keep` without a ! before it."""
    meant = [*plan.own_paths, *(path.removeprefix("!") for path in plan.named)]
    return [
        f"warning: {path} is no longer kept, so the app will not find what it has stored there; "
        f"the instances still have that, and {keep_line(plan, path)} brings it back"
        for path in last.keep
        if not covers(meant, path)
    ]


def _line(name: str, value: str | None) -> str:
    return f"  {name:<8} {value}" if value else ""
