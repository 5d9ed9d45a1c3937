"""The settings of the example unit on which the box's own behaviour depends."""

from configparser import ConfigParser
from pathlib import Path

UNIT = Path(__file__).parents[2] / "examples/systemd/carlos.service"


def test_systemd_neither_gives_up_on_a_box_nor_cuts_its_stop_short():
    (unit := ConfigParser(interpolation=None)).read_string(UNIT.read_text())
    assert unit["Unit"]["StartLimitIntervalSec"] == "0"
    assert unit["Service"].getint("RestartSec") >= 1
    assert unit["Service"]["TimeoutStartSec"] == unit["Service"]["TimeoutStopSec"] == "infinity"
