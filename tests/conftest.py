import gc
import os
import signal
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

# OpenMP reads these as torch loads. Where a test asks for more threads, one that spun while it waited would take the
# core of another worker.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

if not torch.cuda.is_available():  # Triton reads this when it is first imported, which torch may do in any test.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that never become garbage. Keep the garbage collector from walking them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_configure(config):
    """trackio reads these when it is first imported, which TRL may do while tests are collected."""
    store = TemporaryDirectory(ignore_cleanup_errors=True)
    config.add_cleanup(store.cleanup)
    os.environ["TRACKIO_DIR"] = store.name
    for name in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session", autouse=True)
def _no_plots():
    """PNG files take as long as a tiny run's training. Commands that run in a process of their own still draw them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("drillyard.report.html.write_plot", lambda *_: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_works():
    """A background job starts with SIGINT ignored, and would pass that on to the commands that it runs."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family)` is the folder of a small random model, with a byte-level tokenizer."""
    from tests.tiny import save_tiny

    torch.set_num_threads(1)  # Faster than two at this size.
    return cache(lambda family="llama": save_tiny(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def shared_data():
    """Public data sets that lie beside the checkout and are not part of it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test data is not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def qwen3(shared_data):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(shared_data / "qwen3-0.6b")
