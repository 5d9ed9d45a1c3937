"""A warm start splits a `web:` line as the shell does."""

import os
import subprocess

import pytest

from carlos.base.sandbox.running import _words

VARIABLES = {"PORT": "8", "SPACED": "a b", "EMPTY": "", "STAR": "*", "QUOTED": 'a"b'}


@pytest.mark.parametrize(
    "line",
    [
        'serve --bind 127.0.0.1:$PORT "$PORT"x',
        'serve $SPACED "$SPACED" $EMPTY "$EMPTY" $UNSET $QUOTED',
        "serve '$PORT' ${PORT:-1} \\$PORT $STAR $PWD # a comment",
        "serve {a,b} $'c d' ${SPACED/a/z}",
    ],
)
def test_the_words_are_the_shells(line, monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {line}"], env=os.environ)
    assert _words(line) == printed.decode().splitlines()
