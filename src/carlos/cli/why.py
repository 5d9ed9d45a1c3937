"""carlos why"""

from carlos.cli.client import Client
from carlos.cli.options import Json
from carlos.cli.output import quoted, relative, say, say_json
from carlos.model import names


def why(host: str, json: Json = False) -> None:
    """Say why an instance is awake and when it will sleep, or what will wake it."""
    host = names.host_name(host)
    answer = Client().send("GET", f"/hosts/{host}/why")
    if json:
        say_json(answer)
        return
    verb = "has" if answer["state"] == "failed" else "is"
    say(f"{host} {verb} {answer['state']}: {answer['words']}.")
    if wake := answer["last_wake"]:
        say(f"Last wake: {relative(wake['at'])}, for {wake['cause']} ({wake['detail']})")
    if visit := answer["last_visit"]:
        client = visit["user_agent"] or "a client with no user agent"
        say(f"Last visit that counted: {relative(visit['at'])}, {visit['path']} from {client}")
    if answer["trouble"]:
        say(f"Trouble: {answer['trouble']}")
    for line in quoted(answer["last_output"]):
        print(line)
