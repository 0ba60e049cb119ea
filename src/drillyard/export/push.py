"""Uploading an export to the Hugging Face Hub. The local copy is only read."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from drillyard.errors import InputError, RunError, describe

RETRY_SECONDS = (1.0, 3.0, 10.0, 30.0)


def prepare_repo(repo: str) -> str:
    """Check the token and the right to write, before any long work. A new repository is private. Returns its id."""
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise InputError(f"--push: {describe(error)}") from None
    if get_token() is None:
        raise InputError("--push needs a Hugging Face token that can write. Run `hf auth login`, or set HF_TOKEN.")
    created: list[str] = []
    api = HfApi()
    _retrying(repo, api.whoami)
    _retrying(repo, lambda: created.append(api.create_repo(repo, private=True, exist_ok=True).repo_id))
    return created[-1]


def push(folder: Path, repo: str) -> None:
    _retrying(repo, partial(HfApi().upload_folder, repo_id=repo, folder_path=folder))


def _retrying(repo: str, request: Callable[[], object]) -> None:
    """Try again after a lost connection, 408, 429 or 5xx. Any other answer is final."""
    for pause in (*RETRY_SECONDS, None):
        try:
            request()
            return
        except Exception as error:
            status = _status(error)
            if status in (401, 403):
                raise InputError(
                    f"The Hub refused your token for {repo} ({status}). Use one that can write there."
                ) from error
            if pause is None or not (status is None or status in (408, 429) or status >= 500):
                raise RunError(
                    f"Pushing to {repo} failed ({describe(error):.200}). The same command tries again."
                ) from error
            time.sleep(pause)


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, which the Hub's client sometimes wraps."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(getattr(error, "response", None), "status_code", None)
