import pytest

import drillyard
from drillyard.runs.folder import RunFolder
from tests.report.kit import TINY


@pytest.fixture
def train(tiny, tmp_path, monkeypatch):
    """A real run of a tiny model. It draws no PNG, which would take longer than the training."""
    monkeypatch.setattr("drillyard.report.html.write_plot", lambda *_: None)

    def run(**overrides):
        recipe = {"model": tiny(), "env": "tests.toys:Letters", "grpo": TINY, "eval": {"episodes": 0}, "check": False}
        return RunFolder(drillyard.train(recipe, out=tmp_path / "run", **overrides).folder)

    return run
