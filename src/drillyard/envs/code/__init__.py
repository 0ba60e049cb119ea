"""The `code` environment: repair or speed up a Python function."""
