"""A Model Context Protocol server as an environment, through the official client."""
