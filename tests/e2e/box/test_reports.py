"""Bills, metrics and webhooks, on a real box."""

import csv
from decimal import Decimal

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.box import refusal, run_cli
from tests.support.hook import receiver
from tests.support.waiting import until


def test_a_bill_by_the_operators_rate_sheet(start_box, tmp_path):
    sheet = tmp_path / "rates.toml"
    sheet.write_bytes(b"\xef\xbb\xbf[egress]\r\nprice = 1_000_000\r\nfree = 0.000002\r\n")
    box = start_box("15m", "--rates", sheet)
    box.deploy()
    box.get(f"/{'x' * 7000}")
    sent = box.json("usage")[0]["egress_bytes"]
    bill = box.json("bill")
    assert Decimal(bill["usd"]) == round(Decimal(sent - 2000) / 1000, 2) > 5
    lines = {line["item"]: line for line in csv.DictReader(box.cli("bill", "--csv").splitlines())}
    assert (lines["egress"]["usd"], lines["instance_hours"]["price"]) == (bill["usd"], "0.01")
    assert f"operator owes ${bill['usd']}" in box.cli("bill")

    sheet.write_text("[egress]\nprice = -1")
    assert "egress.price" in refusal(run_cli("serve", "--data", tmp_path / "2", "--rates", sheet))


def samples(box):
    text = box.api.get(f"{box.console}/metrics").text
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


def test_metrics_need_the_token_and_do_not_grow_with_the_apps(start_box):
    box = start_box()
    assert httpx.get(f"{box.console}/metrics", trust_env=False).status_code == 401
    before = samples(box)
    for app in ("app", "other"):
        box.deploy(app)
        box.schedule(app=app, every="1s")
    box.get()
    until(lambda: samples(box)["carlos_ticks_total", "ok"] >= 2)
    until(lambda: samples(box)["carlos_memory_bytes",] > 2**20)
    after = samples(box)
    assert after.keys() == before.keys()
    assert after["carlos_instances", "awake"] == after["carlos_wakes_total", "command"] == 2
    assert after["carlos_requests_total",] == 1
    assert after["carlos_awake_seconds_total", "deploy or command"] > 0


def test_a_webhook_on_a_network_that_the_operator_allows(start_box):
    box = start_box("15m", "--webhook-network", "127.0.0.1")
    box.deploy()
    assert "is private" in refusal(box.try_cli("apps", "set", "--webhook", "http://127.0.0.2/"))
    with receiver() as hook:
        box.cli("apps", "set", "--webhook", hook.url.replace("localhost", "127.0.0.1"))
        box.schedule(path="/tick?status=403", every="1s")
        (message,) = until(lambda: hook.messages)
    assert (message["event"], message["host"]) == ("tick refused", "app.localhost")
