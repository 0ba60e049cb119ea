"""Turns public tool schemas and dialogues into a varied log for the `calls` recipe."""
