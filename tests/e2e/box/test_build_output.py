"""A `build:` line may do as it likes with its release's files."""

from tests.e2e.box.test_safe_defaults import site


def test_a_build_may_remove_the_procfile(start_box):
    box = start_box()
    for page in ("good", "bad"):
        box.cli("deploy", site(box, "app", "build: rm Procfile", index=page))
    cached = {"If-Modified-Since": box.get().headers["Last-Modified"]}
    box.cli("rollback")
    fresh = box.get(headers=cached)
    assert (fresh.status, fresh.body) == (200, b"good")
