"""The environment interface and the built-in environments."""
