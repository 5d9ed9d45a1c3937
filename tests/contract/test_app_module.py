import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from carlos import app

TICK = {"Authorization": "Bearer token", "x-carlos-schedule-at": "60"}


def test_only_the_token_makes_a_tick(monkeypatch):
    monkeypatch.setenv("CARLOS_ADMIN_TOKEN", "token")
    environ = {"HTTP_AUTHORIZATION": "Bearer token", "HTTP_X_CARLOS_SCHEDULE_AT": "60"}
    assert app.occurrence(TICK) == app.occurrence(environ) == datetime.fromtimestamp(60, UTC)
    for change in ({"Authorization": "Bearer tokén"}, {"x-carlos-schedule-at": ""}):
        assert (app.is_tick(TICK | change), app.occurrence(TICK | change)) == (False, None)


@pytest.mark.parametrize("given", ["Bearer ", "Bearer None", ""])
def test_off_the_platform_it_fails_closed(monkeypatch, given):
    monkeypatch.delenv("CARLOS_ADMIN_TOKEN", raising=False)
    assert not app.is_tick(TICK | {"Authorization": given})
    with pytest.raises(app.TimerError, match="not running on a carlos box"):
        app.set_timer("a", timedelta(), "/")


def test_it_needs_the_standard_library_alone():
    script = f"import runpy; runpy.run_path({app.__file__!r})"
    subprocess.run([sys.executable, "-I", "-S", "-c", script], check=True)
