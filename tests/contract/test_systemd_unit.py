"""The settings of the example unit on which the box's own behaviour depends."""

from configparser import ConfigParser
from inspect import signature
from pathlib import Path

from carlos.base.process.confinement import NEEDS_A_CGROUP
from carlos.cli.serve import serve

UNIT = Path(__file__).parents[2] / "examples/systemd/carlos.service"


def test_systemd_neither_gives_up_on_a_box_nor_cuts_its_stop_short():
    (unit := ConfigParser(interpolation=None)).read_string(UNIT.read_text())
    assert unit["Unit"]["StartLimitIntervalSec"] == "0"
    assert unit["Service"].getint("RestartSec") >= 1
    assert unit["Service"]["TimeoutStartSec"] == unit["Service"]["TimeoutStopSec"] == "infinity"


def test_the_socket_unit_holds_the_default_ports():
    lines = UNIT.with_suffix(".socket").read_text().splitlines()
    held = [line.partition("=")[2] for line in lines if line.startswith("ListenStream=")]
    defaults = signature(serve).parameters
    assert held == [defaults["listen"].default, defaults["console_listen"].default]


def test_the_unit_delegates_what_a_box_needs_in_order_to_serve_others():
    (unit := ConfigParser(interpolation=None)).read_string(UNIT.read_text())
    assert f"`Delegate={unit['Service']['Delegate']}`" in NEEDS_A_CGROUP
