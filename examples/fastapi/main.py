"""Reminders that come due while the app sleeps.

carlos deploy examples/fastapi --app reminders
curl -X POST 'http://reminders.localhost:8080/reminders?text=tea&seconds=60'
"""

import os
import sqlite3
from contextlib import closing
from datetime import timedelta

from fastapi import FastAPI, HTTPException, Request

from carlos.app import is_tick, set_timer

app = FastAPI()


def query(sql: str, *parameters: object) -> list[tuple]:
    with closing(sqlite3.connect(os.environ["CARLOS_DB"])) as db, db:
        return db.execute(sql, parameters).fetchall()


query("CREATE TABLE IF NOT EXISTS reminders (id INTEGER PRIMARY KEY, text, due DEFAULT 0)")


@app.get("/")
def reminders() -> list[dict]:
    return [
        {"text": text, "due": bool(due)} for text, due in query("SELECT text, due FROM reminders")
    ]


@app.post("/reminders", status_code=201)
def add(text: str, seconds: int) -> None:
    ((number,),) = query("INSERT INTO reminders (text) VALUES (?) RETURNING id", text)
    set_timer(f"reminder-{number}", timedelta(seconds=seconds), f"/reminders/{number}/due")


@app.post("/reminders/{number}/due")
def come_due(number: int, request: Request) -> None:
    if not is_tick(request.headers):
        raise HTTPException(403)
    query("UPDATE reminders SET due = 1 WHERE id = ?", number)
