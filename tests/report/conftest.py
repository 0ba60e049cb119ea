import pytest

import drillyard
from drillyard.runs.folder import RunFolder
from tests.report.kit import TINY


@pytest.fixture
def train(tiny, tmp_path):
    """A real run of a tiny model."""

    def run(**overrides):
        recipe = {
            "model": tiny(),
            "env": "tests.toys:Letters",
            "warmup": {"steps": 0},
            "grpo": TINY,
            "eval": {"episodes": 0},
            "check": False,
        }
        return RunFolder(drillyard.train(recipe, out=tmp_path / "run", **overrides).folder)

    return run
