"""A Streamlit script, which opens its database only once a browser has connected."""

import sqlite3

import streamlit as st

with sqlite3.connect("visits.db") as db:
    db.execute("CREATE TABLE IF NOT EXISTS names (name)")
    if st.button("Sign"):
        db.execute("INSERT INTO names VALUES ('a visitor')")
    st.text(f"signed by {db.execute('SELECT count(*) FROM names').fetchone()[0]}")
