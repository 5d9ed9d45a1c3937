"""Datasette, known by the dependencies. It publishes the databases that come with the project."""

import shlex

from carlos.model.own_paths import is_database
from carlos.runtime.detection.project import Detected, Project


def detect(project: Project) -> Detected | None:
    if not project.lists("datasette"):
        return None
    words = [word for path in project.files if is_database(path) for word in ("-i", path)]
    words += [f"--metadata={path}" for path in project.files if path.startswith("metadata.")][:1]
    for option, folder in (("--template-dir", "templates"), ("--plugins-dir", "plugins")):
        words += [option, folder] * project.has(folder)
    web = shlex.join(["datasette", "serve", *words]) + " --host 127.0.0.1 --port $PORT"
    return Detected("a Datasette site", {"web": web})
