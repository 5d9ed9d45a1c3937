from carlos.cli import bars
from tests.support.waiting import until


def test_without_a_terminal_only_slow_work_logs_how_far_it_is(capsys, monkeypatch):
    with bars.bars(is_logged=True) as bar:
        bar.show("sending", 1, 4)
    assert capsys.readouterr().err == ""

    monkeypatch.setattr(bars, "_LOGGED_EVERY", 0.01)
    with bars.bars(is_logged=True) as bar:
        bar.show("sending", 1, 4)
        until(lambda: "still sending, 25% done, after " in capsys.readouterr().err)
        bar.hear({"step": "build: make"})
        until(lambda: "still working, after " in capsys.readouterr().err)
