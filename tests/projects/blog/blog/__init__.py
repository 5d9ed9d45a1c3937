"""A Flask app as the tutorials write it: a factory, an instance folder and a log file."""

import logging
from pathlib import Path

from flask import Flask, request
from flask_sqlalchemy import SQLAlchemy

db = SQLAlchemy()


class Post(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    text = db.Column(db.Text)


def create_app():
    app = Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = "sqlite:///blog.db"
    db.init_app(app)
    with app.app_context():
        db.create_all()
    Path("logs").mkdir(exist_ok=True)
    app.logger.addHandler(logging.FileHandler("logs/blog.log"))

    @app.route("/", methods=["GET", "POST"])
    def posts():
        if request.method == "POST":
            db.session.add(Post(text=request.form["text"]))
            db.session.commit()
        return [post.text for post in Post.query]

    return app
