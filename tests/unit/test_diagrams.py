"""The state diagrams in docs/architecture.md show the machine as it is."""

import pytest

from carlos.model.instance.state import Copy
from tests.support.diagrams import PAGE, TABLES, diagram, redrawn


@pytest.mark.parametrize("name", TABLES)
def test_the_page_has_an_up_to_date_diagram_of_each_table(name):
    assert f"```mermaid\n{diagram(name)}```" in PAGE.read_text(), (
        "run `python -m tests.support.diagrams`"
    )


def test_redrawing_adds_a_new_change_and_touches_nothing_else(monkeypatch):
    page = PAGE.read_text()
    monkeypatch.setitem(TABLES["COPY_CHANGES"], (Copy.ABSENT, Copy.IN_USE), "a new change")
    before, line, after = redrawn(page).partition("    ABSENT --> IN_USE: a new change\n")
    assert line
    assert before + after == page
