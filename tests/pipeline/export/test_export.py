import json
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import GenerationConfig

import drillyard
from drillyard.core.errors import InputError
from drillyard.engine.model.passes import joined_logprobs
from drillyard.pipeline.export.folder import export_run
from drillyard.pipeline.stored_model import trained_agent
from drillyard.rollout.loop import Rollout
from drillyard.runs.folder import RunFolder
from drillyard.training.samples import sample_of
from tests.engine.model.test_embeddings import damaged
from tests.scripted import play
from tests.tiny import save_tiny
from tests.toys import Guess

STOCK = """
import json, sys
sys.modules["drillyard"] = None
import torch
from pathlib import Path
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

found = {}
for name, case in json.load(sys.stdin).items():
    adapter = Path(case["folder"], "adapter_config.json").exists()
    model = (AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM).from_pretrained(case["folder"])
    tokenizer = AutoTokenizer.from_pretrained(case["folder"])
    prompt = tokenizer.apply_chat_template(case["messages"], tools=case["tools"], add_generation_prompt=True)
    logprobs = model(torch.tensor([case["tokens"]])).logits[0].log_softmax(-1)
    chosen = [logprobs[target - 1, case["tokens"][target]].item() for target in case["targets"]]
    found[name] = {"prompt": prompt["input_ids"], "logprobs": chosen, "adapter": adapter}
print(json.dumps(found))
"""


def trained(model, out, **overrides):
    recipe = {"model": model, "env": "tests.toys:Guess", "warmup": {"steps": 4, "learning_rate": 0.01}}
    recipe |= {"grpo": {"steps": 1, "tasks_per_step": 1, "max_turn_tokens": 8}, "eval": {"episodes": 2}}
    return RunFolder(drillyard.train(recipe, out=out, **overrides).folder)


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    return trained(tiny(), tmp_path_factory.mktemp("run"))


def export(run, out, merge=False, dtype=None):
    export_run(run, out, merge=merge, dtype=dtype, best=False)
    return out


@pytest.mark.slow
def test_exports_give_the_trained_models_prompts_and_log_probs_without_drillyard(run, tiny, tmp_path):
    qwen = save_tiny(tmp_path / "qwen", "qwen3", template="qwen3")
    native = trained(qwen, tmp_path / "native", chat_template_kwargs={"enable_thinking": False})
    repaired = trained(damaged(tmp_path / "base", "zero")[0], tmp_path / "repaired")
    quantised = trained(
        save_tiny(tmp_path / "wide", hidden_size=64, intermediate_size=128),
        tmp_path / "4bit",
        compute={"load_in_4bit": True},
    )
    runs = {"adapter": (run, False), "merged": (run, True), "native": (native, False), "native merged": (native, True)}
    runs |= {"repaired": (repaired, False), "4-bit merged": (quantised, True)}
    runs |= {"all weights": (trained(tiny(), tmp_path / "full", lora={"rank": 0}), False)}
    cases, wanted = {}, {}
    for name, (folder, merge) in runs.items():
        agent = trained_agent(folder)
        episode = play(Rollout(make_env=Guess, policy=agent.policy()))
        sample = sample_of(episode)
        with torch.no_grad():
            wanted[name] = list(episode.turns[0].context_tokens), joined_logprobs(agent.model, [sample], 1.0).tolist()
        out = export(folder, tmp_path / "exports" / name, merge)
        cases[name] = {"folder": str(out), "messages": episode.opening, "tools": episode.tools} | vars(sample)
    output = subprocess.run([sys.executable, "-c", STOCK], input=json.dumps(cases), capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    for name, found in json.loads(output.stdout).items():
        assert found["adapter"] == (name in ("adapter", "native", "repaired")), name
        assert found["prompt"] == wanted[name][0], name
        assert found["logprobs"] == pytest.approx(wanted[name][1], abs=1e-3), name


@pytest.mark.slow
def test_the_cards_code_gives_the_evaluated_reply_whatever_the_bases_generation_config(tmp_path):
    model = save_tiny(tmp_path / "model")  # Its eos is not its template's end of turn.
    base = GenerationConfig.from_pretrained(model)
    base.update(do_sample=True, temperature=5.0, repetition_penalty=3.0, min_new_tokens=100)
    base.save_pretrained(model)
    keys = {"warmup": {"steps": 30}, "grpo": {"steps": 0, "max_turn_tokens": 30}, "eval": {"episodes": 0}}
    run = trained(model, tmp_path / "run", tool_format="compact", **keys)
    episode = play(Rollout(make_env=Guess, policy=trained_agent(run).policy()))
    assert not episode.turns[0].cut
    for merge in (False, True):
        out = export(run, tmp_path / f"merged-{merge}", merge)
        names = {"FOLDER": str(out), "messages": list(episode.opening), "tools": list(episode.tools)}
        exec(re.search(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)[1], names)
        assert tuple(names["reply"].tolist()) == episode.turns[0].sampled_tokens


def test_qlora_takes_real_steps_on_4_bit_weights(tmp_path):
    model = save_tiny(tmp_path / "model", hidden_size=64, intermediate_size=128)
    grpo = {"steps": 2, "group_size": 8}
    run = trained(model, tmp_path / "run", env="tests.toys:Letters", compute={"load_in_4bit": True}, grpo=grpo)
    losses = [row["loss"] for row in run.metrics() if row["kind"] == "warmup"]
    assert losses[-1] < 0.8 * losses[0]
    assert all(row["grad_norm"] > 0 and row["logprob_gap_max"] < 1e-3 for row in run.metrics()[-2:])
    weight = trained_agent(run).model.module.get_decoder().layers[0].mlp.up_proj.base_layer.weight
    assert (weight.dtype, weight.quant_state.quant_type, weight.quant_state.nested) == (torch.uint8, "nf4", True)


def test_merged_weights_come_in_the_chosen_dtype(run, tmp_path):
    weights = load_file(export(run, tmp_path / "out", merge=True, dtype="bfloat16") / "model.safetensors")
    assert {weight.dtype for weight in weights.values()} == {torch.bfloat16}


def test_the_card_holds_the_recipe_and_results_but_no_local_path_or_secret(tiny, tmp_path):
    class Keyed(Guess):
        def __init__(self, api_key):
            self.api_key = api_key

    run = trained(tiny(), tmp_path / "run", env=Keyed, env_args={"api_key": "hunter2"})
    card = (export(run, tmp_path / "out") / "README.md").read_text()
    assert "grpo (this model) | 2 |" in card and "grpo against warmup" in card and "max_turn_tokens = 8" in card
    assert "hunter2" not in card and tiny() not in card


def test_an_export_never_replaces_other_files_but_may_be_repeated(run, tmp_path):
    out = export(run, tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    export(run, out)
    with pytest.raises(InputError, match="not empty"):
        export(run, out, merge=True)
    assert (out / "notes.txt").read_text() == "mine" and not (out / "model.safetensors").exists()


@pytest.mark.parametrize("lost", ["adapter_model.safetensors", "tokenizer.json"])
def test_exporting_again_writes_what_was_deleted_and_keeps_what_was_edited(run, tmp_path, lost):
    out = export(run, tmp_path / "out")
    (out / "README.md").write_text("Mine")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    (out / lost).unlink()
    assert {path.name: path.read_bytes() for path in export(run, out).iterdir()} == before
    (out / "adapter_model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="has changed since it was exported"):
        export(run, out)


@pytest.mark.parametrize("merge", [False, True])
def test_an_empty_folder_is_filled_in_place_with_files_of_one_mode(run, tmp_path, merge):
    """In place, because a mount point cannot be replaced."""
    (out := tmp_path / "out").mkdir()
    (mine := tmp_path / "mine").touch()
    folder = out.stat().st_ino
    (out / "lost+found").mkdir()
    assert {path.stat().st_mode for path in export(run, out, merge).glob("*.*")} == {mine.stat().st_mode}
    assert out.stat().st_ino == folder
