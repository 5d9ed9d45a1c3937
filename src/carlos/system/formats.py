"""Every stored format carries a version, and a newer one is refused rather than misread."""

from carlos.core.errors import CarlosError


class NewerFormat(CarlosError):
    code = "newer_format"


def require_known_format(what: object, found: int, known: int) -> None:
    if found > known:
        raise NewerFormat(
            f"{what} has format {found}, and this carlos reads up to {known}", "upgrade carlos"
        )
