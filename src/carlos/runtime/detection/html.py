"""A folder of HTML."""

import re

from carlos.model.records import Plan
from carlos.runtime.detection.project import Detected, Project

# Such a project needs a server, and serving its folder would publish its source.
_OF_A_SERVER = re.compile(
    r"[^/]*\.(py|rb|go)|.*\.php|go\.mod|Cargo\.toml|Gemfile|pom\.xml|requirements\.txt"
    r"|pyproject\.toml|Procfile|(.*/)?[^/]*\.(db|sqlite3?)"
)
# These would be published only if the whole project is served.
_BELOW_THE_TOP = re.compile(
    r"(.*/)?server\.[cm]?[jt]s|(api|backend|server|(netlify/)?functions)/[^/]*\.(py|rb|go|[cm]?[jt]s)"
)


def detect(project: Project) -> Detected | None:
    if any(map(_OF_A_SERVER.fullmatch, project.files)):
        return None
    folders = (".", "public", "site", "www", "dist", "_site", "docs")
    folder = next((one for one in folders if project.has(f"{one}/index.html")), None)
    if folder is None and any(re.fullmatch(r"[^/]+\.html?", path) for path in project.files):
        folder = "."
    if folder == "." and any(map(_BELOW_THE_TOP.fullmatch, project.files)):
        return None
    return Detected("a folder of HTML", {}, Plan(static={"/": folder})) if folder else None
