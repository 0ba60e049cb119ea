"""OpenEnv in both directions: a server for any environment, and an environment for any server."""
