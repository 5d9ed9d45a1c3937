from tests.e2e.box.test_static_files import deploy, site


def test_a_site_and_its_settings_are_deployed_and_served_through_any_box_and_move(fleet):
    fleet.start_all("ab")
    deploy(fleet.any, site(fleet.any, "one"))
    owner, (other,) = fleet.owner(), fleet.others()
    path = site(other, "two")
    (path / "carlos.toml").write_text(f'block = ["/index.*"]\n{(path / "carlos.toml").read_text()}')
    assert deploy(other, path)["changes"] == [
        'block = ["/index.*"]',
        'env.WORD = "two" (it was "one")',
    ]
    tag = owner.get().headers["ETag"]
    assert (other.get().body, other.get("/index.html").status) == (b"two", 404)

    other.call("POST", f"{other.console}/v1/fleet/boxes/{owner.name}/drain")
    assert (fleet.owner(), other.get().headers["ETag"], owner.get().body) == (other, tag, b"two")
    assert other.why()["last_wake"] is None
