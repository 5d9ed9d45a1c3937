"""What a Procfile line means."""

from tests.support.waiting import until


def test_every_kind_of_line_is_bash(start_box):
    box = start_box()

    def noting(role):
        """To sh, `&>` starts a job in the background, whose output goes elsewhere."""
        return f"echo {role}-{{a,b}} &>> {box.shared}/lines"

    lines = [f"{role}: {noting(role)}" for role in ("build", "release")]
    lines.append(f"sidecar: {noting('sidecar')}; touch {box.shared}/done; sleep 300")
    box.cli("deploy", box.project(*lines, web=f"{noting('web')} && ./app"), "--app", "app")
    until((box.shared / "done").exists)
    assert (box.shared / "lines").read_text().splitlines() == [
        f"{role}-a {role}-b" for role in ("build", "release", "web", "sidecar")
    ]
