"""Other people's conventions: TRL, OpenEnv, OpenAI's API and data sets."""
