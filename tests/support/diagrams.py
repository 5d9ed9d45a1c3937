"""Draws the state diagrams of docs/architecture.md from the machine's tables.

Run `python -m tests.support.diagrams` after changing a table.
"""

import re
from pathlib import Path

from carlos.model.instance import state

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"
TABLES = {name: table for name, table in vars(state).items() if name.endswith("_CHANGES")}


def diagram(name):
    """The Mermaid source for one table. Its first line is a comment that names the table."""
    changes = TABLES[name]
    values = dict.fromkeys(value for change in changes for value in change)
    lines = [f"%% {name}, drawn by `python -m tests.support.diagrams`", "stateDiagram-v2"]
    lines += [f'    state "{value}" as {value.name}' for value in values]
    lines += [f"    {old.name} --> {new.name}: {why}" for (old, new), why in changes.items()]
    return "\n".join(lines) + "\n"


def redrawn(page):
    """The page, with each diagram that names a table drawn again."""
    return re.sub(r"(?ms)^%% (\w+_CHANGES)\b.*?(?=^```$)", lambda found: diagram(found[1]), page)


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text()))
