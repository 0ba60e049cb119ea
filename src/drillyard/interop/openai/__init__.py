"""A model behind an OpenAI-compatible URL. Its modules load the SDK, which is slow, so import them late."""


def is_endpoint(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))
