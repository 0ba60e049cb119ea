"""`pytest -m gpu`. Each test also runs on the CPU, so that a failure on a GPU is the GPU path's and not the test's."""

import pytest
import torch

import drillyard
from benchmarks.speed.shaped import save_shaped
from drillyard.engine.model.backends.choose import _has_tensor_cores
from drillyard.engine.model.passes import joined_logprobs, plain_logprobs
from drillyard.engine.samplers.base import Sampling
from drillyard.engine.samplers.local import LocalSampler
from drillyard.runs.folder import RunFolder
from tests.engine.model.test_passes import loss_and_gradient, random_tree
from tests.engine.samplers.test_graphs import change_weights, held_to_even_tokens
from tests.engine.samplers.test_local import converse, gap, samples_of
from tests.tiny import load, relative, save_tiny

CUDA = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")])
pytestmark = [
    pytest.mark.parametrize("device", ["cpu", CUDA]),
    # A fallback that works would hide that the fast path does not.
    pytest.mark.filterwarnings("error:This model"),
]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Heads as wide as a GPU's kernels need."""
    return save_tiny(tmp_path_factory.mktemp("small"), "qwen3", head_dim=64, hidden_size=64, initializer_range=0.05)


def skip_bf16_on_a_t4(device, dtype):
    if (device, dtype) == ("cuda", "bfloat16") and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this card has no bf16")


def assert_close(model, samples, tolerance):
    fast, plain = (loss_and_gradient(model, way, samples, 1.0) for way in (joined_logprobs, plain_logprobs))
    assert (fast[0] - plain[0]).abs().mean() < tolerance and relative(fast[2], plain[2]) < 4 * tolerance


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2.5e-5), ("bfloat16", 0.03)])
def test_the_update_agrees_with_the_plain_one(small, device, dtype, tolerance, checkpointing):
    skip_bf16_on_a_t4(device, dtype)
    model = load(small, device=device, dtype=dtype, gradient_checkpointing=checkpointing)
    assert model.backend.flex == model.backend.triton_head == _has_tensor_cores(model.device)
    assert_close(model, random_tree(0, count=6, longest=200), tolerance)


def test_bursts_sample_what_single_tokens_do(small, device):
    model = load(small, device=device, dtype="float32")
    bursts, single = (converse(LocalSampler(model, way), range(20), length=30) for way in ("bursts", "single"))
    assert samples_of(bursts) == samples_of(single) and gap(model, bursts) < 1e-3


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 0.03)])
def test_graphs_are_kept_and_follow_the_weights(small, device, dtype, tolerance):
    model = load(small, device=device, dtype=dtype)
    sampler = LocalSampler(model, "bursts")
    for _ in range(2):
        assert gap(model, converse(sampler, range(4), turns=2)) < tolerance
        assert gap(model, held_to_even_tokens(sampler)) < tolerance
        sampler.release()
        assert bool(model.kept_graphs) == (device == "cuda")
        change_weights(model)


@pytest.mark.parametrize("compute", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"load_in_4bit": True}])
def test_a_run_takes_steps(small, device, compute, tmp_path):
    skip_bf16_on_a_t4(device, compute.get("dtype"))
    grpo = {"steps": 2, "tasks_per_step": 2, "max_turn_tokens": 8}
    recipe = {
        "model": small,
        "env": "tests.toys:Letters",
        "warmup": {"steps": 0},
        "grpo": grpo,
        "eval": {"episodes": 2},
    }
    drillyard.train(recipe, out=tmp_path, compute=compute | {"device": device})
    assert all(row["grad_norm"] > 0 and row["logprob_gap"] < 0.05 for row in RunFolder(tmp_path).metrics())


def test_a_model_of_qwen3s_shape(device, tmp_path):
    changes = {} if device == "cuda" else {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
    model = load(save_shaped(tmp_path, **changes), device=device)
    model.restore({name: 0.05 * weight for name, weight in model.snapshot().items()})
    assert model.backend.name != "plain" and model.backend.triton_attention == (device == "cuda")
    assert_close(model, random_tree(1), 0.05)
    assert gap(model, converse(LocalSampler(model, "bursts"), range(4), Sampling(), turns=2)) < 0.25
