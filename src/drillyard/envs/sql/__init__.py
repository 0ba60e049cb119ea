"""Answering a question by exploring a SQLite database."""
