"""Wordle: find a secret word from letter-by-letter feedback."""
