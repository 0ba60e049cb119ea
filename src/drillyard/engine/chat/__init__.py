"""Messages to tokens, and sampled tokens to tool calls."""
