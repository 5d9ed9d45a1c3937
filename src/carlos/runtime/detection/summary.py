"""A plan in the few lines that `deploy` prints."""

from collections.abc import Iterable

from carlos.model.own_paths import covers
from carlos.model.records import Plan
from carlos.runtime.detection.planning import Planned


def of_processes(planned: Planned) -> list[str]:
    if planned.kind is None:
        return []
    names = ("build", "release", "web", *planned.plan.workers)
    lines = (_line(name, planned.processes.get(name)) for name in names)
    return [f"found {planned.kind}", *filter(None, lines)]


def of_paths(plan: Plan, databases: Iterable[str]) -> list[str]:
    """The paths in a plan, and what becomes of the databases that came with the release."""
    keep = (f"{path} (as $CARLOS_DB)" if path == plan.database else path for path in plan.keep)
    static = (f"{prefix} from {folder}" for prefix, folder in plan.static.items())
    parts = {"static": static, "keep": keep, "cache": plan.cache}
    lines = [_line(name, ", ".join(values)) for name, values in parts.items()]
    for path in databases:
        named = f'keep = ["{path}"] in carlos.toml'
        if not covers(plan.own_paths, path):
            lines.append(
                f"warning: {path} will be read-only, and shared by all instances; with {named}, "
                "each gets its own copy"
            )
        elif not covers(plan.seeded, path):
            lines.append(f"your own {path} is not used; to start instances from it, put {named}")
    return list(filter(None, lines))[:10]


def _line(name: str, value: str | None) -> str:
    return f"  {name:<8} {value}" if value else ""
