"""Uploading an export to the Hugging Face Hub. The local copy is only read."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from drillyard.core.errors import InputError, RunError, describe

T = TypeVar("T")


def prepare_repo(repo: str) -> str:
    """Check the token and the right to write, before any long work. A new repository is private. Returns its id."""
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise InputError(f"--push: {describe(error)}") from None
    if get_token() is None:
        raise InputError("--push needs a Hugging Face token that can write. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi()
    _retrying(repo, api.whoami)
    return _retrying(repo, partial(api.create_repo, repo, private=True, exist_ok=True)).repo_id


def push(folder: Path, files: Sequence[str], repo: str) -> None:
    """Only these `files`. Whatever else the user keeps in the folder stays here."""
    _retrying(repo, partial(HfApi().upload_folder, repo_id=repo, folder_path=folder, allow_patterns=list(files)))


def _retrying(repo: str, request: Callable[[], T]) -> T:
    transient, pauses = retry_if_exception(_transient), wait_exponential(exp_base=3)
    try:
        return Retrying(retry=transient, wait=pauses, stop=stop_after_attempt(5), reraise=True)(request)
    except Exception as error:
        if (status := _status(error)) in (401, 403):
            raise InputError(
                f"The Hub refused your token for {repo} ({status}). Use one that can write there."
            ) from error
        raise RunError(f"Pushing to {repo} failed ({describe(error):.200}). The same command tries again.") from error


def _transient(error: BaseException) -> bool:
    """A lost connection, 408, 429 or 5xx. Any other answer is final."""
    status = _status(error)
    return isinstance(error, Exception) and (status is None or status in (408, 429) or status >= 500)


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, which the Hub's client sometimes wraps."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(getattr(error, "response", None), "status_code", None)
