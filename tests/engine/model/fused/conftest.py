import pytest

from tests.tiny import save_tiny


@pytest.fixture(scope="module", params=["qwen2", "qwen3", "mistral"])
def wide_heads(request, tmp_path_factory):
    """Heads that are wide enough for the native kernels."""
    return save_tiny(tmp_path_factory.mktemp("wide"), request.param, head_dim=32)
