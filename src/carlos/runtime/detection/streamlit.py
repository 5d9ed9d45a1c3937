"""Streamlit, known by a script that imports it."""

import shlex

from carlos.model.records import Plan
from carlos.runtime.detection.project import Detected, Project

_OPTIONS = (
    "--server.address 127.0.0.1 --server.port $PORT --server.headless true "
    "--server.fileWatcherType none --browser.gatherUsageStats false"
)


def detect(project: Project) -> Detected | None:
    scripts = [path for path, _ in project.search_modules(r"^(from|import) streamlit\b")]
    if not scripts:
        return None
    # A helper module imports it too, but only the main script sets up the page.
    beside = (path for path in scripts if path.count("/") == scripts[0].count("/"))
    main = next((path for path in beside if "set_page_config" in project.text(path)), scripts[0])
    web = f"streamlit run {shlex.quote(f'./{main}')} {_OPTIONS}"
    plan = Plan(packages=project.unless_listed("streamlit"))
    return Detected("a Streamlit app", {"web": web}, plan)
