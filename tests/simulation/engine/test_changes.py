"""A release or a variable that would break an app is caught, and a sleeper misses nothing."""

import pytest

from carlos.control.operations import apps, releases, rollouts, variables
from carlos.control.operations import data as data_operations
from carlos.model.errors import WakeFailed
from tests.support import data
from tests.support.keeping import Kept


def answer_probes(world, status_for):
    """Each process answers its probe with the status for its blueprint. None is a crash."""
    start = world.runtime.start_server

    def starting(spec, **how):
        server = start(spec, **how)
        if (status := status_for(spec)) is None:
            world.loop.call_later(0.5, server.crash)
        world.runtime.health = status
        return server

    world.runtime.start_server, world.runtime.start_takes = starting, 1


def refuse_typos(world, hosts=None):
    def status(spec):
        is_chosen = hosts is None or spec.instance.host in hosts
        has_typo = "typo" in {**spec.app.env, **spec.instance.env}.values()
        return None if is_chosen and has_typo else 200

    answer_probes(world, status)


def listed(world, host=None):
    rows = world.do(variables.list_variables, "app", "env", host).items
    return {row.name: row.value for row in rows}


@pytest.mark.parametrize("host", [None, "app.localhost"])
@pytest.mark.parametrize("is_asleep", [True, False])
def test_a_variable_that_stops_the_app_from_starting_is_not_kept(world, instance, is_asleep, host):
    refuse_typos(world)
    world.set_env(host, MODE="good")
    world.visit()
    world.advance(1000 * is_asleep)
    with pytest.raises(WakeFailed, match="nothing was changed"):
        world.set_env(host, MODE="typo")
    assert listed(world, host) == {"MODE": "good"}
    world.advance(1000)
    assert (instance.state.process, world.visit()) == ("asleep", "v1")


def test_only_one_instance_ever_runs_a_bad_variable(world):
    refuse_typos(world)
    for number in range(3):
        world.visit(world.add(f"{number}.localhost").record.host)
    with pytest.raises(WakeFailed):
        world.set_env(MODE="typo")
    assert [server.spec.app.env for server in world.runtime.servers[3:]] == [{"MODE": "typo"}]


def test_a_variable_that_a_later_instance_cannot_start_with_is_undone(world):
    _, later = sorted((world.add(f"{n}.localhost") for n in "ab"), key=lambda one: one.record.id)
    refuse_typos(world, hosts=[later.record.host])
    world.set_env(MODE="good")
    for name in "ab":
        world.visit(f"{name}.localhost")
    with pytest.raises(WakeFailed, match="undone"):
        world.set_env(MODE="typo", NEW="1")
    world.advance(1000)
    assert (listed(world), world.visit(later.record.host)) == ({"MODE": "good"}, "v1")


@pytest.mark.parametrize("is_asleep", [True, False])
def test_a_health_path_that_is_down_is_tried_on_one_instance_and_not_kept(world, is_asleep):
    answer_probes(world, lambda spec: 503 if spec.app.health == "/down" else 200)
    hosts = [world.add(f"{number}.localhost").record.host for number in range(3)]
    world.configure(health="/up")
    for host in hosts:
        world.visit(host)
    world.advance(1000 * is_asleep)
    with pytest.raises(WakeFailed, match="nothing was changed"):
        world.configure(health="/down", sidecar=True)
    row = world.do(apps.list_apps, "", 1).items[0]
    assert (row.health, row.sidecar) == ("/up", False)
    world.advance(1000)
    assert [world.visit(host) for host in hosts] == ["v1"] * 3
    assert [server.spec.app.health for server in world.runtime.servers].count("/down") == 1


def test_a_failing_app_takes_its_cure_one_variable_at_a_time(world, instance):
    world.visit()
    world.advance(1000)
    answer_probes(world, lambda spec: 200 if len(spec.app.env) == 2 else None)
    world.set_env(A="1")
    world.set_env(B="2")
    assert world.visit() == "v1"


def test_an_instance_that_has_never_started_is_not_started_with_half_its_variables(world, instance):
    world.set_env("app.localhost", A="1")
    assert world.runtime.servers == []


@pytest.mark.parametrize("is_asleep", [True, False])
def test_a_release_that_begins_to_answer_400_fails(world, instance, is_asleep):
    answer_probes(world, lambda spec: 400 if spec.version == "v2" else 302)
    world.visit()
    world.advance(1000 * is_asleep)
    with pytest.raises(WakeFailed, match="with 400"):
        world.deploy("v2")
    assert world.visit() == "v1"


def test_so_does_a_variable(world, instance):
    answer_probes(world, lambda spec: 400 if spec.app.env else 200)
    world.visit()
    with pytest.raises(WakeFailed, match="with 400"):
        world.set_env(ALLOWED_HOSTS="elsewhere")


def test_a_sleeper_whose_host_a_release_does_not_allow_stays_on_its_version(world, instance):
    world.add("first.localhost")
    world.visit()
    world.advance(1000)
    world.visit("first.localhost")
    refused = ("v2", "app.localhost")
    answer_probes(world, lambda run: 400 if (run.version, run.instance.host) == refused else 200)
    world.deploy("v2")
    assert world.visit() == "v1"
    assert "with 400" in world.why().trouble


def test_an_app_that_has_always_answered_400_deploys(world, instance):
    world.runtime.health = 400
    world.visit()
    assert world.deploy("v2").status == 400


def with_lines(world, failing=(), **lines):
    """Each version's line notes the version in the data."""

    def migrate(spec):
        paths = world.layout.instance(spec.app.id, spec.instance.id)
        data.write(paths.database, spec.version)
        return int(spec.version in failing)

    world.runtime.migrate = migrate
    for version, line in lines.items():
        world.runtime.procfiles[version] = {"web": "serve"} | ({"release": line} if line else {})


def deploy_beside(sleeper, *versions):
    world = sleeper.world
    world.add("awake.localhost", hibernate=False, wait=True)
    for version in versions:
        world.advance(1)
        world.deploy(version)


@pytest.mark.parametrize(
    ("lines", "ran"),
    [
        ({"v2": "a", "v3": "b", "v4": "c"}, ["v2", "v3", "v4"]),
        ({"v2": "a", "v3": "a", "v4": "b"}, ["v3", "v4"]),
        ({"v2": "a", "v3": None, "v4": "a"}, ["v4"]),
        ({"v2": "a", "v3": None}, ["v2"]),
        ({f"v{n}": f"to {n}" for n in range(2, 20)}, [f"v{n}" for n in range(2, 20)]),
    ],
)
def test_a_sleeper_runs_each_different_line_that_it_missed(kept, lines, ran):
    with_lines(kept.world, **lines)
    kept.park("old")
    deploy_beside(kept, *lines)
    assert kept.read() == ["old", *ran]
    kept.sleep()
    assert kept.read() == ["old", *ran]
    shipped = {row.version for row in kept.world.do(releases.list_releases, "app").items}
    assert shipped >= {*ran}


def test_the_instance_that_goes_first_runs_what_it_missed_too(kept):
    with_lines(kept.world, v2="a", v3="b")
    kept.park("old")
    kept.world.release("v2")
    kept.world.advance(1)
    kept.world.deploy("v3")
    assert kept.read() == ["old", "v2", "v3"]


def test_missed_lines_are_all_or_nothing(kept):
    with_lines(kept.world, v2="a", v3="b")
    kept.park("old")
    deploy_beside(kept, "v2", "v3")
    with_lines(kept.world, failing=["v3"])
    assert (kept.read(), kept.row.version) == (["old"], "v1")


def test_a_line_that_was_rolled_back_is_not_owed(kept):
    with_lines(kept.world, v2="a", v3="bad", v4="c", v5="d")
    kept.park("old")
    deploy_beside(kept, "v2", "v3", "v4")
    kept.world.do(rollouts.roll_back, "app", "v2")
    kept.world.deploy("v5")
    assert kept.read() == ["old", "v2", "v5"]


def test_a_line_that_has_only_failed_does_not_block_its_correction(kept):
    with_lines(kept.world, failing=["v2"], v2="migrat", v3="migrate")
    kept.park("old")
    kept.world.release("v2")
    assert kept.read() == ["old"]
    kept.world.deploy("v3")
    assert kept.read() == ["old", "v3"]


def test_a_new_instance_and_imported_data_get_only_the_current_line(kept, tmp_path):
    with_lines(kept.world, v2="a", v3="b")
    kept.park("old")
    deploy_beside(kept, "v2", "v3")
    kept.world.advance(1)
    assert Kept(kept.world, "new.localhost").read() == ["v3"]
    data.write(tmp_path / "import.db", "imported")
    kept.do(data_operations.import_data, tmp_path / "import.db", is_archive=False)
    assert kept.read() == ["imported", "v3"]
