import pytest

from carlos.control.console.rendering import _templates


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("blog.localhost is in the account bob", "blog.localhost is in the account bob."),
        ("no instance at blog.localhost", "No instance at blog.localhost."),
        ("", "."),
    ],
)
def test_a_sentence_gets_a_capital_unless_it_starts_with_a_host(text, shown):
    assert _templates.from_string("{{ text | sentence }}").render(text=text) == shown
