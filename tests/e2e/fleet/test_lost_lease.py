"""A box that loses its lease while it is busy."""

import signal

from tests.support.waiting import until


def test_a_box_with_a_stalled_upload_rejoins_in_time_to_keep_its_instances(fleet, monkeypatch):
    relay = fleet.relay(int(fleet.minio.address.rpartition(":")[2]))
    with monkeypatch.context() as patch:
        endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.port}"}
        patch.setattr(fleet.minio, "env", fleet.minio.env | endpoint)
        a = fleet.start("a")
    a.deploy()
    b, (etcd,) = fleet.start("b"), fleet.etcd.processes
    relay.last_words = f"PUT /bucket/fleet/instances/{a.instance()['id']}/chunks/".encode()
    a.sql("CREATE TABLE kept AS SELECT 42")
    backup = a.start_cli("db", "backup")
    until(lambda: not relay.carries, "an upload that gets no answer")

    etcd.send_signal(signal.SIGSTOP)
    until(lambda: all("lost its lease" in box.log for box in (a, b)), "both deadlines")
    relay.carries = True  # for new connections alone
    etcd.send_signal(signal.SIGCONT)
    until(lambda: all(box.log.count("serving apps") == 2 for box in (a, b)), "both to rejoin", 90)
    backup.communicate()
    assert b.sql("SELECT * FROM kept") == [[42]]
    assert (b.instance()["box"], b.instance()["notices"]) == ("a", [])
