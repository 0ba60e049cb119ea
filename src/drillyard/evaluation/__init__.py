"""Held-out runs and their statistics."""
