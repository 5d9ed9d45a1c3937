"""Reading a file that a person wrote, and writing settings for another program."""

import json
from pathlib import Path

from carlos.model.errors import BadInput

STDIN = Path("/dev/stdin")  # Windows has no such file, so it is opened by its descriptor


def read_text(path: Path, most_bytes: int = 1024 * 1024) -> str:
    """Read a UTF-8 file without its byte-order mark, and with every line ending as LF."""
    try:
        with open(
            0 if path == STDIN else path, encoding="utf-8-sig", closefd=path != STDIN
        ) as file:
            text = file.read(most_bytes + 1)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise BadInput(f"{path.name} is not UTF-8 text", "save it as UTF-8")
    if len(text) > most_bytes:
        raise BadInput(f"{path.name} is too large", f"expected at most {most_bytes // 1024} KiB")
    return text


def as_toml(table: dict[str, object], separator: str = "\n") -> str:
    return separator.join(f"{json.dumps(key)} = {_as_toml(value)}" for key, value in table.items())


def _as_toml(value: object) -> str:
    if isinstance(value, dict):
        return f"{{{as_toml(value, ', ')}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_toml, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str)
