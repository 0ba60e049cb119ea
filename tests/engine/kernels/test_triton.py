"""On a GPU if there is one, and otherwise under Triton's interpreter, which has no bf16."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from drillyard.core.tokenset import TokenSet
from drillyard.engine.kernels import decode as decoding
from drillyard.engine.kernels.attention_shapes import Layer
from drillyard.engine.kernels.head import Head
from drillyard.engine.model.backends import choose
from drillyard.engine.model.backends.tree import TreeBackend
from drillyard.engine.samplers.local import LocalSampler
from drillyard.engine.tree import Span, new_nodes, new_positions
from tests.cli.kit import ROOT
from tests.engine.kernels.test_attention import by_definition, random_paths
from tests.engine.model.test_passes import assert_passes_agree, random_tree
from tests.engine.samplers.test_local import converse, gap, samples_of
from tests.tiny import load, relative

decode, head = (pytest.importorskip(f"drillyard.engine.kernels.gpu.{name}") for name in ("decode", "head"))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TYPES = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 3e-3)])
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


@TYPES
@pytest.mark.parametrize("way", [decode, decoding])
@pytest.mark.parametrize(("group", "width", "window", "softcap"), [(3, 16, None, None), (1, 24, 40, 1.5)])
def test_decoding_attends_as_the_definition_says(monkeypatch, way, group, width, window, softcap, dtype, tolerance):
    monkeypatch.setattr(decode, "_MOST_KEYS", 48)
    monkeypatch.setattr(decode, "_MOST_QUERIES", 13)
    (whole, nodes), generator = random_paths(group), torch.Generator().manual_seed(0)
    query, pairs = (torch.randn(nodes, heads, width, generator=generator).to(dtype) for heads in (2 * group, 4))
    layer = Layer(index=0, scale=0.3, softcap=softcap, window=window)
    pages = torch.randperm(3 * nodes, generator=generator)[:nodes]
    store = torch.zeros(3 * nodes, 4, width, dtype=dtype).index_copy_(0, pages, pairs)
    last = [Span(path=span.path, count=min(span.count, 3)) for span in whole]
    tables = way.tables([Span(path=pages.numpy()[span.path], count=span.count) for span in last])
    given = query[new_nodes(last)], store, *map(torch.from_numpy, (new_positions(last), *tables))
    found = way.attend(layer, *(tensor.to(DEVICE) for tensor in given)).cpu()
    assert (
        found.dtype == dtype
        and relative(found, by_definition(whole, layer, query, pairs, query)[0][new_nodes(last)]) < tolerance
    )


def test_a_shared_prefix_is_listed_once_and_the_work_is_that_of_the_live_paths():
    spans = [Span(path=np.r_[10**6 : 10**6 + 1000, 20 * row : 20 * row + 20], count=1) for row in range(32)]
    chains = decode.tables(spans)[0]
    assert chains[:, 1].sum() == 1000 + 32 * 20 and chains[chains[:, 4] == 32, 1].sum() == 1000


@TYPES
@pytest.mark.parametrize(("softcap", "temperature", "masked"), [(None, 1.0, False), (2.0, 0.7, True)])
def test_the_head_kernel_gives_the_plain_log_probs_and_gradients(softcap, temperature, masked, dtype, tolerance):
    torch.manual_seed(0)
    plain = Head(nn.Linear(40, 403, bias=False), SimpleNamespace(logit_scale=1.5, final_logit_softcapping=softcap))
    plain.to(DEVICE, dtype).float()
    hidden = torch.randn(70, 40, device=DEVICE).to(dtype).float().requires_grad_()
    nodes, tokens = torch.arange(90) % 70, torch.randint(260, 403, (90,))
    tokens[70:75] = tokens[:5]
    sets = [None, TokenSet.from_bits(np.packbits(np.arange(403) >= 260, bitorder="little").tobytes())] * 35 * masked
    arguments, weights = (nodes.to(DEVICE), tokens.to(DEVICE), temperature, 32, sets), torch.randn(90, device=DEVICE)
    results = [
        (found, *torch.autograd.grad(found @ weights, (hidden, plain.linear.weight)))
        for found in (head.logprobs(plain, hidden.to(dtype), *arguments), plain.logprobs(hidden, *arguments))
    ]
    assert all(relative(*pair) < tolerance for pair in zip(*results, strict=True))


@pytest.fixture
def as_on_a_gpu(monkeypatch, tiny):
    monkeypatch.setattr(choose, "_triton_kernels", lambda device: {"attention", "head"})
    return lambda: load(tiny("gemma2"), device=DEVICE, dtype="float32")


@pytest.mark.slow
@pytest.mark.filterwarnings("error:This model")
def test_a_model_samples_and_learns_the_same_on_the_kernels(as_on_a_gpu):
    model = as_on_a_gpu()
    assert model.backend == TreeBackend(triton_attention=True, triton_head=True)
    assert_passes_agree(model, random_tree(0, count=3))
    played = [converse(LocalSampler(model, way), range(2), turns=1, length=3) for way in ("bursts", "single")]
    model.backend = TreeBackend()
    wanted = samples_of(converse(LocalSampler(model, "single"), range(2), turns=1, length=3))
    assert all(samples_of(each) == wanted and gap(model, each) < 1e-4 for each in played)


@pytest.mark.parametrize(("broken", "left"), [("attention", "head"), ("head", "attention")])
def test_a_kernel_that_fails_turns_off_only_itself(as_on_a_gpu, monkeypatch, broken, left):
    if broken == "attention":
        tables = decode.tables  # It forgets the root of a long path.
        monkeypatch.setattr(decode, "tables", lambda spans: tables([replace(s, path=s.path[-256:]) for s in spans]))
    else:  # It is right going forward.
        backward = head._Logprobs.backward
        monkeypatch.setattr(head._Logprobs, "backward", lambda context, given: backward(context, 2 * given))
    with pytest.warns(UserWarning, match=f"without its Triton {broken} kernel"):
        assert as_on_a_gpu().backend == TreeBackend(**{f"triton_{left}": True})


@pytest.mark.slow
def test_the_kernels_compile_ahead_of_time_within_shared_memory_and_registers(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    said = subprocess.check_output([sys.executable, ROOT / "scripts/compile_triton.py", "--quick"], env=environment)
    for target in ("sm_75 fp16", "sm_75 fp32", "sm_80 bf16", "sm_90 bf16"):
        names = ["attend_chain", "merge", *["head_tile"] * ("sm_75" not in target)]
        assert all(f"{target} {name}" in said.decode() for name in names)
