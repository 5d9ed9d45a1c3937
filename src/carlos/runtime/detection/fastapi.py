"""FastAPI and Starlette, known by a module that makes an app, or that has a factory for one."""

import shlex

from carlos.model.records import Plan
from carlos.runtime.detection.project import UVICORN, Detected, Project

_MAKERS = "create_app|create_application|get_app|get_application|make_app"
_APP = rf"^(\w+)\s*(?::[^=\n]+)?=\s*(?:fastapi\.)?(?:FastAPI|Starlette|{_MAKERS})\("
_FACTORY = rf"^def ({_MAKERS})\("


def detect(project: Project) -> Detected | None:
    if not any(project.search_modules(r"^[ \t]*(from|import) (fastapi|starlette)\b")):
        return None
    for pattern, option in ((_APP, ""), (_FACTORY, " --factory")):
        for path, match in project.search_modules(pattern):
            folder, module = project.import_name(path)
            web = UVICORN.format(shlex.quote(f"{module}:{match[1]}")) + option
            return _planned(project, web + f" --app-dir {shlex.quote(folder)}" * bool(folder))
    return None


def _planned(project: Project, web: str) -> Detected:
    processes = {"web": web}
    if project.lists("alembic") and project.has("alembic.ini"):
        processes["release"] = "python -m alembic upgrade head"
    packages = project.unless_listed("fastapi")
    if any(project.search_modules(r"\bWebSocket\b")):
        packages.append("websockets")
    driver = (
        "+aiosqlite" if project.lists("aiosqlite") and project.lists("sql(alchemy|model)") else ""
    )
    plan = Plan(packages=packages, database_url=f"sqlite{driver}:///$CARLOS_DB")
    return Detected("a FastAPI app", processes, plan)
