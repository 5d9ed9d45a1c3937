#!/usr/bin/env bash
# Makes projects with their frameworks' own generators, in TOOLS/projects, and downloads what their
# builds need, so that the tests ask no registry.
set -euo pipefail
tools=$1
here=$(cd "$(dirname "$0")" && pwd)
rm -rf "$tools"/{projects,python,generators,npm}
mkdir "$tools/projects"
cd "$tools/projects"

# Wagtail's Django needs a newer Python than the oldest that carlos runs on.
micromamba create --quiet --yes --prefix "$tools/python" --channel conda-forge python=3.12 pip
"$tools/python/bin/python" -m venv "$tools/generators"
pip=("$tools/generators/bin/pip" --quiet)
"${pip[@]}" wheel --wheel-dir "$tools/wheels" 'wagtail==8.1.*' gunicorn
"${pip[@]}" install --no-index --no-compile --find-links "$tools/wheels" wagtail
"$tools/generators/bin/wagtail" start cms
"$tools/generators/bin/django-admin" startproject mysite
"${pip[@]}" wheel --wheel-dir "$tools/wheels" -r cms/requirements.txt
"$here/../../.venv/bin/pip" --quiet wheel --wheel-dir "$tools/wheels" radicale sqlmodel pip

export npm_config_cache=$tools/npm
npx --yes express-generator@4 --view=ejs express >/dev/null
npx --yes create-vite@9 vite --template vanilla --no-interactive >/dev/null
cp -r "$here/guestbook" .
for project in express vite guestbook; do
    (cd "$project" && npm install --silent && rm -r node_modules)
done
rm -r "$tools/generators"
