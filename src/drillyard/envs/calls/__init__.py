"""The `calls` environment: make the tool calls that a log of conversations shows."""
