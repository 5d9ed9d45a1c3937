"""A FastAPI app that reads DATABASE_URL, as one written for Heroku does."""

import os

from fastapi import FastAPI
from sqlmodel import Field, Session, SQLModel, create_engine, select


class Hero(SQLModel, table=True):
    id: int | None = Field(default=None, primary_key=True)
    name: str


engine = create_engine(os.environ["DATABASE_URL"])
SQLModel.metadata.create_all(engine)
app = FastAPI()


@app.post("/")
def add(name: str):
    with Session(engine) as session:
        session.add(Hero(name=name))
        session.commit()


@app.get("/")
def names():
    with Session(engine) as session:
        return session.exec(select(Hero.name)).all()
