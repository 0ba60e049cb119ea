"""What a command lets through to the terminal."""

import pytest

from tests.cli.kit import drillyard

LIBRARY = """
import logging, warnings
from tqdm.auto import tqdm

def chatter():
    list(tqdm(range(2), desc="a library's bar"))
    warnings.warn("a library's warning")
    logging.getLogger("noisy").warning("a library's log")
    logging.getLogger("noisy").error("an error")

def reward():
    warnings.warn("blamed on its caller", stacklevel=2)
    return 1.0
"""
ENVIRONMENT = """
import logging, warnings
import noisy
from drillyard import Env

class Loud(Env):
    reward = staticmethod(noisy.reward)

    def reset(self, task):
        noisy.chatter()
        warnings.warn("my own warning")
        logging.getLogger("mine").warning("my own log")
        return "Go."
"""


@pytest.mark.parametrize("asked", [False, True])
def test_other_libraries_warn_only_when_asked_and_the_users_code_always(tmp_path, monkeypatch, asked):
    (site := tmp_path / "site-packages").mkdir()
    (site / "noisy.py").write_text(LIBRARY)
    (tmp_path / "loud.py").write_text(f"import sys; sys.path.append({str(site)!r})\n{ENVIRONMENT}")
    monkeypatch.setenv("PYTHONWARNINGS", "default" if asked else "")
    done = drillyard("eval", f"{tmp_path}/loud.py:Loud", "--policy", "random", "--episodes", 1)
    assert done.returncode == 0 and all(text in done.stderr for text in ("my own warning", "my own log", "an error"))
    for text in ("a library's warning", "a library's log", "blamed on its caller"):
        assert (text in done.stderr) == asked
    assert "a library's bar" not in done.stderr


@pytest.mark.slow
def test_the_doctor_prints_its_findings_alone():
    done = drillyard("doctor")
    assert "fast_paths" in done.stdout and done.stderr == ""
