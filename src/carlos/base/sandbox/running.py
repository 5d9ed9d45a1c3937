"""Runs a `web:` line in this interpreter, as a new one would have run it."""

import os
import re
import runpy
import sys
from types import ModuleType

SHELL = "/bin/bash"  # of every Procfile line, as on Heroku

_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)", re.ASCII)
_PLAIN = re.compile(r'([\w ./:=,@+-]|\$[A-Za-z_]|"\$[A-Za-z_]\w*")*', re.ASCII)
_PLAIN_WORD = re.compile(r"[\w./:=,@+-]+", re.ASCII)


def run(line: str) -> None:
    """Run a line that is one command: `python`, or a script of this environment."""
    program, *arguments = _words(line)
    if not program.startswith("python"):
        arguments.insert(0, os.path.join(os.path.dirname(sys.executable), program))
    sys.orig_argv[:] = [sys.executable, *arguments]
    if arguments[0] == "-u":  # every app's output is unbuffered anyway
        del arguments[0]
    if arguments[0] == "-m":
        sys.argv[:], sys.path[0] = ["-m", *arguments[2:]], os.getcwd()
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:], sys.path[0] = arguments, os.path.dirname(os.path.realpath(arguments[0]))
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = path = os.path.abspath(arguments[0])
        with open(path, "rb") as script:
            code = compile(script.read(), path, "exec")
        exec(code, vars(main))


def _words(line: str) -> list[str]:
    """Split a line into words.

    The shell does all but the simplest, so that the meaning is the same.
    """
    if _PLAIN.fullmatch(line):
        values = {name: os.environ.get(name, "") for name in _VARIABLE.findall(line)}
        if all(map(_PLAIN_WORD.fullmatch, values.values())):
            return _VARIABLE.sub(lambda found: values[found[1]], line).replace('"', "").split()
    reading, writing = os.pipe()
    command = [SHELL, "-c", f"printf '%s\\0' {line}"]
    to_the_pipe = [(os.POSIX_SPAWN_DUP2, writing, 1)]
    shell = os.posix_spawn(SHELL, command, os.environ, file_actions=to_the_pipe)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        words = os.fsdecode(pipe.read()).split("\0")[:-1]
    os.waitpid(shell, 0)
    return words
