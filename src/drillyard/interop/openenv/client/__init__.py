"""An OpenEnv server as an environment."""
