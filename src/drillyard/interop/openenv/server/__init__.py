"""An environment as an OpenEnv server."""
