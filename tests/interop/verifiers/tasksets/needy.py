"""A taskset whose own dependency is not installed."""

import absent_library  # noqa: F401
