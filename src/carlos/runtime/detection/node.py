"""A Node server, known by its package.json. Also how any project's Node packages are installed."""

import re
import shlex

from carlos.model.records import Plan
from carlos.runtime.detection.project import Detected, Project

# Frameworks whose `start` script, if they have one, is for development.
_BUILT_SERVERS = {
    "nuxt": "node .output/server/index.mjs",
    "@sveltejs/adapter-node": "node build",
    "@astrojs/node": "node dist/server/entry.mjs",
}
_VARIABLES = {
    # It would take every request for HTTPS, and so refuse a form that came by HTTP as cross-site.
    "@sveltejs/adapter-node": {"PROTOCOL_HEADER": "x-forwarded-proto"},
    # It ignores $HOST, and listens on every address if it sees signs of a container.
    "fastify-cli": {"FASTIFY_ADDRESS": "127.0.0.1"},
}
_USUAL_FILES = ("server.js", "app.js", "index.js", "src/server.js", "src/index.js")
_COMPILING = re.compile(r"((?:tsc|(?:npm run|yarn|pnpm) build)\b[^&|;]*)&& *")
_PNPM_BY_LOCK = {"5": "7", "6": "8"}


def detect(project: Project) -> Detected | None:
    if not (web := _start(project)):
        return None
    processes = {"web": web}
    if compiling := _COMPILING.match(web):  # once, and not at every wake
        before = filter(None, [build_line(project), compiling[1].rstrip()])
        processes = {"build": " && ".join(dict.fromkeys(before)), "web": web[compiling.end() :]}
    if project.uses("prisma") and project.has("prisma/migrations"):
        processes["release"] = "prisma migrate deploy"
    reads_files = any(map(project.uses, ("prisma", "@libsql/client", "drizzle-orm")))
    needed = (_VARIABLES[package] for package in filter(project.uses, _VARIABLES))
    plan = Plan(
        database_url="file:$CARLOS_DB" if reads_files else "sqlite:$CARLOS_DB",
        env={name: value for variables in needed for name, value in variables.items()},
    )
    if project.uses("next"):
        return Detected("a Next.js app", processes, plan.but(cache=[".next/cache/"]))
    return Detected("a Node app", processes, plan)


def has_built_server(project: Project) -> bool:
    return any(map(project.uses, _BUILT_SERVERS))


def build_line(project: Project) -> str | None:
    script = next((one for one in ("heroku-postbuild", "build") if one in project.scripts), None)
    if script and project.uses("next"):  # each instance would get a copy of the compiler's cache
        return f"npm run {script} && rm -rf .next/cache"
    return script and f"npm run {script}"


def install_line(project: Project) -> str:
    """Install with the tool that wrote the lock, and with the development packages."""
    named = re.match(r"(yarn|pnpm)@(\d[\w.-]*)", str(project.package_json.get("packageManager")))
    tool, version = named.groups() if named else ("", "")
    if project.has("pnpm-lock.yaml"):
        lock = re.search(r"lockfileVersion: \D?(\d+)", project.text("pnpm-lock.yaml"))
        version = version if tool == "pnpm" else _PNPM_BY_LOCK.get(lock[1] if lock else "", "10")
        return f"npm install -g pnpm@{version} && pnpm install --frozen-lockfile --prod=false"
    if "__metadata:" in project.text("yarn.lock"):
        yarn = f"@yarnpkg/cli-dist@{version if tool == 'yarn' else 4}"
        return f"npm install -g {yarn} && YARN_NODE_LINKER=node-modules yarn install --immutable"
    if project.has("package-lock.json") or project.has("npm-shrinkwrap.json"):
        return "npm ci"
    if project.has("yarn.lock"):
        return "npm install -g yarn@1 && yarn install --frozen-lockfile --production=false"
    if project.has("bun.lock") or project.has("bun.lockb"):
        return "npm install -g bun && bun install --frozen-lockfile"
    return "npm install"


def _start(project: Project) -> str | None:
    for package, line in _BUILT_SERVERS.items():
        if project.uses(package):
            return line
    scripts = project.scripts
    name = "start:prod" if "start:prod" in scripts else "start"
    if script := scripts.get(name):
        before = scripts.get(f"pre{name}")
        if re.search(r"npm_|\n", f"{before} {script}"):
            return f"npm run {name}"
        script = f"{before} && {script}" if before else script
        # Without npm in between, a wake is faster and takes less memory.
        script = re.sub(r"^nodemon (?=[\w./-]+\.[cm]?js$)", "node ", script)
        return "next start --hostname 127.0.0.1" if script == "next start" else script
    # With no package.json, a file such as app.js is likelier to be for the browser.
    usual = _USUAL_FILES if project.package_json else ("server.js",)
    for path in (str(project.package_json.get("main", "")), *usual):
        is_server = re.search(r"\b(listen|serve)\(", project.text(path.removeprefix("./")))
        if is_server and path.removeprefix("./") in project.files:
            return f"node {shlex.quote(path)}"
    return None
