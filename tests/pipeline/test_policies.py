import pytest

from drillyard.interop.sources import Source
from drillyard.pipeline.policies import check_policy
from drillyard.runs.folder import RunFolder


@pytest.mark.parametrize(
    ("env", "arguments", "noted"), [("ops", {}, True), ("ops", {"difficulty": "easy"}, False), ("wordle", {}, False)]
)
def test_a_run_played_with_other_env_args_gets_a_note(tmp_path, capsys, env, arguments, noted):
    RunFolder(tmp_path).create('model = "m"\nenv = "ops"\n[env_args]\ndifficulty = "easy"\n', None)
    check_policy(str(tmp_path), Source(env, arguments))
    assert ("other env_args (difficulty)" in capsys.readouterr().err) == noted
