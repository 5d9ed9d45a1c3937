"""The docs' links lead somewhere, and the page of commands names them all."""

import re
from pathlib import Path

import typer

from carlos.cli.main import cli

ROOT = Path(__file__).parents[2]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} ")
        elif not command.hidden:
            yield prefix + name


def test_links_and_anchors_exist():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_every_command_is_listed():
    page = (ROOT / "docs/commands.md").read_text()
    names = list(commands(typer.main.get_command(cli)))
    assert "db query" in names
    assert [name for name in names if not re.search(rf"`(carlos )?{name}[ `]", page)] == []
