import numpy as np
import pytest
from gguf import GGUFReader
from transformers import GenerationConfig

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
        ("llama", "smollm2", "auto", None),
        ("qwen2", "smollm2", "compact", "bfloat16"),
        ("qwen3", "qwen3", "auto", None),
    ],
)
def test_a_gguf_export_has_the_reported_settings_and_tools_where_they_are_json(
    tmp_path, family, template, tool_format, dtype
):
    keys = {"tool_format": tool_format, "grpo": {"max_episode_tokens": 1500}, "eval": {"temperature": 0.5}}
    keys["chat_template_kwargs"] = {"enable_thinking": False}
    text = exported(trained(tmp_path, family, template, **keys), tmp_path / "out", dtype)
    assert ('{{- if .ToolCalls }}<tool_call>\n{"name": "{{ end }}' in text) == (tool_format != "compact")
    assert all(f"PARAMETER {line}\n" in text for line in ("temperature 0.5", "top_k 0", "top_p 1.0", "num_ctx 1500"))
    fields = GGUFReader(tmp_path / "out" / "model.gguf").fields
    assert [fields[key].contents() for key in ("general.sampling.temp", f"{family}.context_length")] == [0.5, 1500]
    generation = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (generation.do_sample, generation.temperature, generation.top_k) == (True, 0.5, 0)


def test_a_gguf_file_with_the_wrong_weights_is_not_kept(tmp_path, monkeypatch):
    run = trained(tmp_path)
    monkeypatch.setattr("gguf.quantize", lambda values, _: np.ascontiguousarray(values[::-1]))
    with pytest.raises(RunError, match="log-probs differ"):
        exported(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()
