"""What goes wrong around vLLM, and what no CPU build does: sleep."""

import math
import socket
import sys
from dataclasses import make_dataclass, replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from safetensors.torch import load_file

from drillyard.core.background import wait_for
from drillyard.core.errors import InputError, RunError
from drillyard.engine.agent import Agent
from drillyard.engine.samplers.base import Request, Sampling
from drillyard.engine.samplers.vllm import server, weights
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.parts import resolve
from tests.engine.samplers.vllm_standin import standing_in
from tests.tiny import load

REQUEST = Request(tokens=(1, 2, 3), max_tokens=3, stop_ids=set(), seed=0, sampling=Sampling(temperature=0.7))
COMPLETIONS = "/v1/completions"


@pytest.fixture
def standin(tiny):
    with standing_in(tiny()) as standin:
        yield standin


@pytest.fixture
def connect(tiny, standin):
    def connect(**overrides):
        recipe = {
            "model": tiny(),
            "env": "-",
            "lora.rank": 4,
            "vllm.url": standin.url + "/v1/",
            "grpo.temperature": 0.7,
        }
        return Agent.load(resolve(load_recipe(recipe | {"compute.device": "cpu"}, overrides)).agent)

    return connect


def sample(agent, **changes):
    return wait_for(agent.sampler.sample(replace(REQUEST, **changes)))


def refusal(status, message="no"):
    return lambda _: (status, {"error": {"message": message}})


def answer(tokens, logprobs):
    return lambda _: (200, {"choices": [{"token_ids": tokens, "logprobs": {"token_logprobs": logprobs}}]})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"mode": "server"}, "needs a url"),
        ({"url": "localhost:8000"}, "http://host:port"),
        ({"url": "http://localhost:port"}, "vllm.url"),
        ({"url": "http://me:hunter2@localhost"}, "VLLM_API_KEY"),
        ({"engine_args": {"tensor_parallel_size": 2}}, "use a server"),
        ({"gpu_memory_utilisation": 0.5}, "Did you mean 'gpu_memory_utilization'"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises(InputError, match=message) as caught:
        load_recipe({"model": "m", "env": "ops", "vllm": table})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "other/model"}, "serves other/model, not"),
        ({"length": 100}, "--max-model-len 2048"),
        ({"mode": "raw_logprobs"}, "needs --logprobs-mode processed_logprobs"),
        ({"max_rank": None}, "needs --enable-lora --max-lora-rank 8"),
        ({"max_rank": 1}, "needs --enable-lora --max-lora-rank 8"),
        ({"key": "secret"}, "set DRILLYARD_KEYS=http://127.0.0.1:[0-9]+=VLLM_API_KEY"),
        ({"answers": {"/v1/models": lambda _: (200, "<html>")}}, "is not a vLLM server"),
        ({"answers": {"/server_info": refusal(404)}}, "needs VLLM_SERVER_DEV_MODE=1"),
        ({"answers": {"/v1/load_lora_adapter": refusal(404)}}, "needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
    ],
)
def test_a_server_that_will_not_do_is_refused_and_left_alone(standin, connect, change, message):
    vars(standin).update(change)
    with pytest.raises(InputError, match=f"{message}.*Start it with: .* vllm serve"):
        connect()
    assert all(body is None for _, body in standin.calls)


def test_other_things_that_stop_a_run_before_it_starts(standin, connect, tmp_path, monkeypatch):
    with socket.socket() as closed, pytest.raises(InputError, match="Cannot reach"):
        closed.bind(("127.0.0.1", 0))
        connect(**{"vllm.url": f"http://127.0.0.1:{closed.getsockname()[1]}"})
    with pytest.raises(InputError, match="sync_dir must be a folder"):
        connect(**{"vllm.sync_dir": tmp_path / "absent"})
    with pytest.raises(InputError, match="embeddings or the head"):
        connect(**{"lora.target_modules": ["lm_head"]})
    standin.base.model.layers[0].self_attn.scaling *= 30
    with pytest.raises(InputError, match="computes another model"):
        connect()
    standin.answers["/collective_rpc"] = refusal(500)
    with pytest.raises(InputError, match="a folder that both see"):
        connect()
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(InputError, match="pip install vllm"):
        connect(**{"vllm.mode": "colocate"})
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="one training process"):
        connect()


def test_a_sync_sends_only_the_adapter_once_and_leaves_no_old_files(standin, connect, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.setenv("DRILLYARD_KEYS", f"{standin.url}=VLLM_API_KEY")
    standin.key, standin.adapters = "secret", {"drillyard-of-an-earlier-run": True, "theirs": True}
    agent = connect(**{"vllm.sync_dir": tmp_path})
    standin.calls.clear()
    agent.model.version += 1
    sample(agent), sample(agent, tokens=(1, 2, 3, 4))
    routes, bodies = zip(*standin.calls, strict=True)
    assert routes == ("/v1/unload_lora_adapter", "/v1/load_lora_adapter", "/reset_prefix_cache", *[COMPLETIONS] * 2)
    assert list(standin.adapters) == ["theirs", bodies[1]["lora_name"]]
    assert list(tmp_path.glob("*/*")) == [Path(bodies[1]["lora_path"])]
    assert bodies[-2]["seed"] != bodies[-1]["seed"]  # Two turns of one episode.


def test_missing_logprobs_become_nan(standin, connect):
    agent = connect()
    whole = sample(agent)
    standin.answers[COMPLETIONS] = answer([5, 6, 7], [None, -1.0, math.nan])
    assert list(map(math.isnan, sample(agent).logprobs)) == [True, False, True]
    unwritable = refusal(400, "Out of range float values are not JSON compliant")
    standin.answers[COMPLETIONS] = lambda body: body["logprobs"] is not None and unwritable(body)
    assert sample(agent).tokens == whole.tokens and all(map(math.isnan, sample(agent).logprobs))


def test_logprobs_after_top_k_are_not_passed_off_as_the_whole_vocabulary(standin, connect):
    agent = connect(**{"grpo.top_k": 2})
    assert all(map(math.isnan, sample(agent, sampling=Sampling(temperature=0.7, top_k=2)).logprobs))
    assert any("not corrected" in note for note in agent.notes())
    with pytest.raises(InputError, match="needs --logprobs-mode raw_logprobs"):
        connect(**{"grpo.top_k": 2, "grpo.temperature": 1})
    standin.mode = "raw_logprobs"
    agent = connect(**{"grpo.top_k": 2, "grpo.temperature": 1})
    assert all(map(math.isfinite, sample(agent, sampling=Sampling(top_k=2)).logprobs))


@pytest.mark.parametrize(
    ("route", "reply", "message"),
    [
        (COMPLETIONS, refusal(500, "engine\x1b[2J\ndead"), r"HTTP 500: engine \[2J dead"),
        (COMPLETIONS, answer(None, None), "no token ids"),
        (COMPLETIONS, answer([], []), "gave 0 tokens"),
        ("/reset_prefix_cache", lambda _: (200, {"success": False}), "could not clear"),
    ],
)
def test_a_failure_in_mid_run_stops_it(standin, connect, route, reply, message, monkeypatch):
    monkeypatch.setattr(server, "RESETS", 2)
    agent = connect()
    agent.model.version += 1
    standin.answers[route] = reply
    with pytest.raises(RunError, match=message):
        sample(agent)


def test_shards_hold_the_checkpoints_weights(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "SHARD_BYTES", 20_000)
    weights.write_base(load(tiny("qwen2")), tmp_path)
    shards = [load_file(file) for file in tmp_path.glob("*.safetensors")]
    written = {name: weight.tolist() for shard in shards for name, weight in shard.items()}
    stored = load_file(Path(tiny("qwen2"), "model.safetensors"))
    assert len(shards) > 2 and written == {name: weight.tolist() for name, weight in stored.items()}


@pytest.fixture
def engine(monkeypatch):
    """A mock of vLLM on a device that can sleep. It answers one request at a time."""
    vllm = MagicMock(__spec__=ModuleSpec("vllm", None), __version__="0")
    vllm.EngineArgs = type(
        "EngineArgs", (make_dataclass("Fields", ["enforce_eager"]),), {"__init__": MagicMock(return_value=None)}
    )
    vllm.current_platform.device_type = "cpu"
    for name in ("vllm", "vllm.platforms", "vllm.lora.request", "vllm.sampling_params"):
        monkeypatch.setitem(sys.modules, name, vllm)
    for name in ("VLLM_ENABLE_V1_MULTIPROCESSING", "VLLM_LOGGING_LEVEL", "VLLM_NO_USAGE_STATS"):
        monkeypatch.setenv(name, "0")  # So that they are put back.
    monkeypatch.setattr("drillyard.engine.samplers.vllm.sampler.LARGEST_FIRST_GAP", math.inf)
    engine = vllm.LLMEngine.from_engine_args.return_value
    engine.renderer.render_cmpl.return_value = ["prompt"]
    output = SimpleNamespace(token_ids=[5], logprobs=[{5: SimpleNamespace(logprob=-1.0)}])
    engine.step = lambda: [
        SimpleNamespace(finished=True, request_id=engine.add_request.call_args[0][0], outputs=[output])
    ]
    return engine


def test_it_holds_no_memory_between_steps_and_never_samples_asleep_or_stale(connect, engine):
    everything, awake, held = {"weights", "kv_cache"}, {"weights", "kv_cache"}, {}

    def load_weights(*_, **__):
        assert "weights" in awake
        held["weights"] = held["wanted"]

    def add_request(*_, **__):
        assert awake == everything and held["weights"] == held["cache"] == held["wanted"]

    def reset_cache(*_, **__):
        held["cache"] = held["weights"]
        return True

    held["wanted"] = 0
    engine.sleep.side_effect = lambda **_: awake.clear()
    engine.wake_up.side_effect = awake.update
    engine.collective_rpc.side_effect, engine.add_request.side_effect = load_weights, add_request
    engine.reset_prefix_cache.side_effect = reset_cache
    agent = connect(**{"vllm.mode": "colocate", "lora.rank": 0})
    for version in (0, 1, 1, 2):
        assert not awake
        agent.model.version = held["wanted"] = version
        assert sample(agent).policy_version == version
        agent.sampler.release()


@pytest.mark.parametrize(("given", "share"), [({}, 0.55), ({"vllm.gpu_memory_utilization": 0.3}, 0.3)])
def test_its_share_is_chosen_unless_it_is_given(connect, engine, monkeypatch, given, share):
    monkeypatch.setattr("drillyard.engine.samplers.vllm.colocated.choose_share", lambda *_, sleeps: 0.55)
    connect(**{"vllm.mode": "colocate", "lora.rank": 0} | given)
    assert sys.modules["vllm"].EngineArgs.__init__.call_args.kwargs["gpu_memory_utilization"] == share


def test_under_a_launcher_the_engine_joins_the_job_once(connect, engine, monkeypatch):
    monkeypatch.setattr("drillyard.engine.samplers.vllm.colocated._kept", [])
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("LOCAL_RANK", "1")
    connect(**{"vllm.mode": "colocate", "lora.rank": 0})
    assert (
        sys.modules["vllm"].EngineArgs.__init__.call_args.kwargs["distributed_executor_backend"] == "external_launcher"
    )
    with pytest.raises(InputError, match="only once"):
        connect(**{"vllm.mode": "colocate"})
    engine.engine_core.shutdown.assert_not_called()


def test_the_engines_failures_are_messages(connect, engine):
    with pytest.raises(InputError, match="Did you mean 'enforce_eager'"):
        connect(**{"vllm.mode": "colocate", "vllm.engine_args": {"enforce_eagre": True}})
    agent = connect(**{"vllm.mode": "colocate", "lora.rank": 0})
    engine.step = MagicMock(side_effect=MemoryError("no room"))
    with pytest.raises(RunError, match="vLLM failed: MemoryError: no room"):
        sample(agent)
    sys.modules["vllm"].current_platform.device_type = "cuda"
    with pytest.raises(InputError, match="the installed vLLM runs on cuda"):
        connect(**{"vllm.mode": "colocate"})


def test_an_adapter_that_vllm_ignores_is_noticed_before_training(standin, connect):
    standin.answers[COMPLETIONS] = lambda body: (200, {"choices": [standin.complete(body | {"model": standin.name})]})
    with pytest.raises(InputError, match="ignores the adapter"):
        connect()
