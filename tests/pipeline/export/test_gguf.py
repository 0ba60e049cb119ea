import numpy as np
import pytest

import drillyard
from drillyard.core.errors import RunError
from drillyard.pipeline.export.folder import export_run
from drillyard.runs.folder import RunFolder
from tests.tiny import save_tiny


def trained(folder, family="llama", template="smollm2", **keys):
    recipe = {"env": "tests.toys:Guess", "warmup": {"steps": 1, "learning_rate": 0.01}, "grpo": {"steps": 0}}
    recipe |= {"model": save_tiny(folder / "model", family, template), "eval": {"episodes": 0}, "check": False}
    return RunFolder(drillyard.train(recipe, out=folder / "run", **keys).folder)


def exported(run, out, dtype=None):
    export_run(run, out, merge=False, dtype=dtype, best=False, gguf=True)
    return (out / "Modelfile").read_text()


@pytest.mark.parametrize(
    ("family", "template", "tool_format", "dtype"),
    [
        ("llama", "smollm2", "hermes", None),
        ("qwen2", "smollm2", "compact", "bfloat16"),
        ("qwen3", "qwen3", "auto", None),
    ],
)
def test_the_modelfile_has_the_template_with_tools_where_they_are_json(tmp_path, family, template, tool_format, dtype):
    text = exported(trained(tmp_path, family, template, tool_format=tool_format), tmp_path / "out", dtype)
    assert "{{ .Content }}<|im_end|>\n<|im_start|>assistant\n" in text
    assert ('<tool_call>\n{"name": "{{ .Function.Name }}", "arguments": ' in text) == (tool_format != "compact")


def test_a_gguf_file_with_the_wrong_weights_is_not_kept(tmp_path, monkeypatch):
    run = trained(tmp_path)
    monkeypatch.setattr("gguf.quantize", lambda values, _: np.ascontiguousarray(values[::-1]))
    with pytest.raises(RunError, match="log-probs differ"):
        exported(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()
