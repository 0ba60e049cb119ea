"""Running untrusted Python.

`pool` is the caller's side. The other modules run in a bare interpreter that loads this package alone, so they import
only the standard library and, relatively, each other.
"""
