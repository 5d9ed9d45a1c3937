"""A site that a Node tool builds, such as Vite, and that needs no server."""

import re
from pathlib import Path

from carlos.model.errors import BadInput
from carlos.model.records import Plan
from carlos.runtime.detection import node
from carlos.runtime.detection.project import Detected, Project

# Each tool's output, and whether that is a single-page app. Those that build on Vite come first.
_TOOLS = {
    "astro": ("dist", False),
    "vitepress": (".vitepress/dist", False),
    "@sveltejs/adapter-static": ("build", False),
    "@11ty/eleventy": ("_site", False),
    "@docusaurus/core": ("build", False),
    "gatsby": ("public", False),
    "react-scripts": ("build", True),
    "@angular/cli": ("dist", True),
    "@vue/cli-service": ("dist", True),
    "parcel": ("dist", True),
    "vite": ("dist", True),
}
_FOR_DEVELOPMENT = re.compile(
    r"(npx )?(vite|astro|vitepress|(@11ty/)?eleventy|docusaurus|gatsby|react-scripts|ng|"
    r"vue-cli-service|parcel|webpack|serve|http-server|live-server|(npm run|yarn|pnpm) dev)\b"
)
_OUTPUTS = (
    "dist",
    "build",
    "out",
    "_site",
    "dist/*/browser",
    "dist/*",
    "*/.vitepress/dist",
    "public",
)


def detect(project: Project) -> Detected | None:
    if "build" not in project.scripts or node.has_built_server(project):
        return None
    configs = (path for path in project.files if re.fullmatch(r"(next|vite)\.config\.\w+", path))
    config = "".join(map(project.text, configs))
    if project.uses("next") and re.search(r"output:\s*.export", config):
        return Detected("a site that Next.js builds", {}, Plan(static={"/": "out"}))
    start = project.scripts.get("start")
    if not _FOR_DEVELOPMENT.match(start) if start else node.detect(project):
        return None
    _require_adapter(project)
    tool = next(filter(project.uses, _TOOLS), "npm")
    output, is_single_page = _TOOLS.get(tool, ("dist", False))
    if chosen := re.search(r"""outDir:\s*['"](?:\./)?(\w[\w-]*(/[\w-]+)*)""", config):
        output = chosen[1]
    plan = Plan(static={"/": output}, single_page=is_single_page)
    return Detected(f"a site that {tool} builds", {}, plan)


def _require_adapter(project: Project) -> None:
    """Refuse SvelteKit's default adapter, which builds nothing except on a few named hosts."""
    adapters = {name for name in project.node_packages if "adapter-" in name and "svelte" in name}
    if adapters == {"@sveltejs/adapter-auto"}:
        raise BadInput(
            "SvelteKit's adapter-auto builds nothing that runs on a server of your own",
            "run `npm install -D @sveltejs/adapter-node`, and import that in its place in "
            "SvelteKit's config; for a site with no server, use adapter-static",
        )


def output_of(code: Path, expected: str) -> str:
    """The folder in which the build has left the site. This blocks."""
    for pattern in (expected, *_OUTPUTS):
        for index in sorted(code.glob(f"{pattern}/index.html")):
            return str(index.parent.relative_to(code))
    raise BadInput(
        f"the build left no index.html in {expected}",
        'name its folder in carlos.toml, with [static] and "/" = "FOLDER", or for a server add '
        "a start script to package.json",
    )
