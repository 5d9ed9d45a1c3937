import os
import sqlite3
from contextlib import closing

from flask import Flask

app = Flask(__name__)


@app.get("/")
def index():
    with closing(sqlite3.connect(os.environ["CARLOS_DB"])) as db:
        (tables,) = db.execute("SELECT count(*) FROM sqlite_master").fetchone()
    return {"host": os.environ["CARLOS_HOST"], "tables": tables}
