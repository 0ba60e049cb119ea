from pathlib import Path

import pytest
from transformers import AutoTokenizer

_QWEN3 = Path(__file__).parents[3] / "shared" / "data" / "qwen3-0.6b"


@pytest.fixture(scope="session")
def qwen3():
    if not _QWEN3.is_dir():
        pytest.skip("Qwen3's tokenizer is not in ../shared/data/qwen3-0.6b")
    return AutoTokenizer.from_pretrained(_QWEN3)
