"""A trained run put to work: hosted, exported for stock servers, compared, and named in place of its environment."""

import json
import re

import pytest
from transformers import AutoTokenizer

import drillyard
from drillyard.core.episode import Reply
from drillyard.core.errors import RunError
from drillyard.engine.model.backends.fused import FusedBackend
from drillyard.interop.openai.server import create_app
from drillyard.interop.openenv.server.app import create_server
from drillyard.pipeline import doctor, host
from drillyard.pipeline.export.folder import export_run
from drillyard.pipeline.stored_model import trained_agent
from drillyard.runs.folder import RunFolder
from tests.cli.kit import drillyard as run_command
from tests.engine.chat.kit import TOOLS, call, user, written
from tests.engine.model.test_choose import with_scaled_gradient
from tests.interop.openenv.kit import Host
from tests.toys import Guess


class Finish(Guess):
    def oracle(self):
        yield "answer", {"digit": 7}


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    warmup = {"steps": 40, "learning_rate": 0.02, "episodes_per_step": 2}
    settings = {
        "lora": {"rank": 0},
        "grpo": {"steps": 0, "max_turn_tokens": 64},
        "eval": {"episodes": 16, "temperature": 0},
    }
    out = tmp_path_factory.mktemp("run")
    return RunFolder(drillyard.train(model=tiny(), env=Finish, warmup=warmup, check=False, out=out, **settings).folder)


@pytest.fixture(scope="module")
def url(run):
    with Host(create_server(create_app("mine", host.Hosted(trained_agent(run).policy()).answer))) as server:
        yield f"{server.url}/v1"


def test_evaluating_through_the_host_gives_the_runs_own_figure(run, url):
    (result,) = drillyard.evaluate(run.path, url, episodes=16)["results"]
    assert result["reward"] == run.stages()[-1]["reward"] and result["well_formed"] == 1


def test_an_open_address_with_no_key_is_refused():
    refused = run_command("host", "any", "--host", "0.0.0.0", DRILLYARD_TOKEN="")
    assert refused.returncode == 2 and "DRILLYARD_TOKEN" in refused.stderr


def test_stock_transformers_reads_an_exports_calls_and_gguf_has_its_weights(run, tmp_path):
    from gguf import GGUFReader

    export_run(run, tmp_path, merge=False, dtype=None, best=False, gguf=True)
    tokenizer, agent = AutoTokenizer.from_pretrained(tmp_path), trained_agent(run)
    calls = (
        call("search", query='a), b="c"\n', limit=3),
        call("finish"),
        call("search", query="x", more=[1, {"a": None}]),
    )
    dialogue = agent.chat.dialogue(TOOLS)
    read = tokenizer.parse_response(
        written(dialogue, Reply(calls=calls)), prefix=dialogue.open([user("?")]), tools=TOOLS
    )
    assert [c["function"] for c in read["tool_calls"]] == [{"name": c.name, "arguments": c.arguments} for c in calls]
    tensors = {tensor.name: tensor.data for tensor in GGUFReader(tmp_path / "model.gguf").tensors}
    assert (tensors["blk.1.ffn_up.weight"] == agent.model.snapshot()["model.layers.1.mlp.up_proj.weight"].numpy()).all()
    assert 'PARAMETER stop "<|im_end|>"' in (tmp_path / "Modelfile").read_text()


def test_an_export_that_is_not_the_trained_model_is_not_kept(run, tiny, tmp_path, monkeypatch):
    untrained = trained_agent(run).model.module.from_pretrained(tiny())
    monkeypatch.setattr("drillyard.engine.agent.save_model", lambda _, folder, **__: untrained.save_pretrained(folder))
    with pytest.raises(RunError, match="log-probs differ"):
        export_run(run, tmp_path / "out", merge=True, dtype=None, best=False)
    assert not (tmp_path / "out").exists()


def test_compare_gives_the_settings_that_differ_and_paired_gains(run, tiny, tmp_path):
    settings = {"grpo": {"steps": 1, "max_turn_tokens": 2, "grammar": False}, "eval": {"episodes": 8}, "check": False}
    drillyard.train(model=tiny(), env=Finish, warmup={"steps": 0}, out=tmp_path, **settings)
    found = json.loads(run_command("compare", tmp_path, run.path, "--json").stdout)
    (gain,) = found["differences"]
    assert found["settings"]["lora.rank"] == [16, 0] and "model" not in found["settings"]
    assert gain["tasks"] == 8 and gain["reward"]["mean"] >= 0.1
    assert len(re.findall("<polyline stroke", (run.path / "compare.html").read_text())) >= 2


@pytest.mark.slow
def test_the_doctor_passes_here_and_notices_a_wrong_gradient(monkeypatch):
    found = {finding.check: finding.status for finding in doctor.examine()}
    assert {"device", "sampling", "update", "memory", "sandbox"} <= found.keys() and "fail" not in found.values()
    compute = FusedBackend.compute

    def wrong_in_a_long_pass(*given):  # The check at load has only short ones.
        return with_scaled_gradient(compute, 2 if len(given[2]) > 100 else 1)(*given)

    monkeypatch.setattr(FusedBackend, "compute", wrong_in_a_long_pass)
    assert {finding.check: finding.status for finding in doctor._model()}["update"] == "fail"
