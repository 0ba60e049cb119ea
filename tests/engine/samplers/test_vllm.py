"""One contract, three ways: a stand-in server, and where vLLM is installed, its engine and its server.

`scripts/test_vllm.sh` installs it and runs these.
"""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import drillyard
from drillyard.core.background import wait_for
from drillyard.engine.agent import Agent
from drillyard.engine.model.passes import plain_logprobs
from drillyard.engine.model.sample import Sample
from drillyard.engine.samplers.base import Request, Sampling
from drillyard.pipeline.load import load_recipe
from drillyard.pipeline.parts import resolve
from drillyard.runs.folder import RunFolder
from tests.engine.samplers.vllm_standin import standing_in
from tests.tiny import save_tiny

needs_vllm = pytest.mark.skipif(
    find_spec("vllm") is None, reason="vLLM is not installed: scripts/test_vllm.sh runs this"
)
LIMIT, START_SECONDS, CLOSE = 512, 600, 2e-3
# Several of vLLM's cache blocks, so that a cache that outlived a sync would be used.
PROMPT = tuple(7 * n % 200 for n in range(300))
COMPUTE = {"dtype": "float32"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A head size that vLLM's kernels take, stored sampling settings, and an end of turn that was never trained."""
    shape = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 128}
    folder = save_tiny(tmp_path_factory.mktemp("vllm"), **shape, tie_word_embeddings=True, initializer_range=0.1)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.get_input_embeddings().weight.data[
        AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<|im_end|>")
    ] = 0
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=2.0)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def real_url(folder, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-model-len {LIMIT}"
    flags += " --gpu-memory-utilization 0.3 --logprobs-mode processed_logprobs --enable-lora --max-lora-rank 8"
    flags += " --no-enable-chunked-prefill"
    # What `vllm serve` runs. That command itself fails in the CPU build, whose package has another name.
    command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", folder, *flags.split()]
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_NO_USAGE_STATS": "1"}
    log, url = tmp_path_factory.mktemp("server") / "log", f"http://127.0.0.1:{port}"
    with log.open("w") as out:
        server = subprocess.Popen(command, env=os.environ | variables, stdout=out, stderr=out, start_new_session=True)
    try:
        for _ in range(START_SECONDS):
            with suppress(httpx.TransportError):
                httpx.get(f"{url}/health", trust_env=False).raise_for_status()
                break
            assert server.poll() is None, log.read_text()[-4000:]
            time.sleep(1)
        yield url
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture(params=["standin", *(pytest.param(way, marks=needs_vllm) for way in ("server", "colocate"))])
def recipe(request, folder):
    recipe = {"model": folder, "env": "tests.toys:Letters", "warmup": {"steps": 0}, "compute": COMPUTE}
    recipe["grpo"] = {"temperature": 0.7, "max_episode_tokens": LIMIT}
    if request.param == "standin":
        with standing_in(folder) as standin:
            yield recipe | {"vllm": {"url": standin.url}}
    elif request.param == "server":
        yield recipe | {"vllm": {"url": request.getfixturevalue("real_url")}}
    else:
        yield recipe | {"vllm": {"mode": "colocate", "engine_args": {"enforce_eager": True}}}


def request(seed=0, temperature=0.7, stop_ids=(), max_tokens=6):
    sampling = Sampling(temperature=temperature)
    return Request(tokens=PROMPT, max_tokens=max_tokens, stop_ids=set(stop_ids), seed=seed, sampling=sampling)


def sample(agent, *requests):
    async def together():
        return await asyncio.gather(*map(agent.sampler.sample, requests))

    return wait_for(together())


@torch.no_grad()
def gap(agent, completion, temperature=0.7, prompt=PROMPT):
    """The largest difference from the log-probs of the trainer's model, as it is now."""
    tokens = prompt + completion.tokens
    own = plain_logprobs(
        agent.model, [Sample(tokens=tokens, targets=tuple(range(len(prompt), len(tokens))))], temperature
    )
    return (own.cpu() - torch.tensor(completion.logprobs)).abs().max().item()


def change_weights(model, seed):
    generator = torch.Generator().manual_seed(seed)
    model.restore({name: w + 0.05 * torch.randn(w.shape, generator=generator) for name, w in model.snapshot().items()})


@pytest.mark.parametrize("rank", [0, 4])
def test_after_a_sync_it_samples_from_the_updated_weights(recipe, rank):
    agent = Agent.load(resolve(load_recipe(recipe, {"lora.rank": rank})).agent)
    assert agent.repaired  # The checkpoint that a server began with has another embedding.
    earlier = sample(agent, request(), request(temperature=0))
    assert gap(agent, earlier[0]) < CLOSE
    for update in (1, 2):
        agent.sampler.release()
        change_weights(agent.model, update)
        later = sample(agent, request(), request(temperature=0))
        assert gap(agent, later[0]) < CLOSE and gap(agent, later[1], 1.0) < CLOSE
        assert gap(agent, earlier[0]) > 100 * CLOSE and later[1].tokens != earlier[1].tokens
        assert [(c.policy_version, c.exact) for c in later] == [(update, False)] * 2
        earlier = later


def test_seeds_stop_tokens_and_cancelled_requests(recipe):
    agent = Agent.load(resolve(load_recipe(recipe, {"lora.rank": 4})).agent)
    first, again, *others = sample(agent, *map(request, (5, 5, 6, 2**63 - 1)))
    assert first.tokens == again.tokens and len({c.tokens for c in (first, *others)}) == 3
    stop = first.tokens[2]
    (stopped,) = sample(agent, request(5, stop_ids=[stop]))
    assert stopped.tokens == first.tokens[: first.tokens.index(stop) + 1] and gap(agent, stopped) < CLOSE
    with pytest.raises(TimeoutError):
        wait_for(asyncio.wait_for(agent.sampler.sample(request(max_tokens=60)), 0.03))
    agent.sampler.release()
    change_weights(agent.model, 1)
    assert gap(agent, sample(agent, request())[0]) < CLOSE


def test_a_whole_step_of_requests_at_once(recipe):
    agent = Agent.load(resolve(load_recipe(recipe, {"lora.rank": 0, "grpo.temperature": 1})).agent)
    # More prompt tokens than vLLM takes in one pass, and no prefix in common.
    prompts = [(n, *PROMPT) for n in range(32)]
    requests = [replace(request(temperature=1, max_tokens=1 + n % 2), tokens=prompts[n]) for n in range(32)]
    completions = sample(agent, *requests)
    assert [len(completion.tokens) for completion in completions] == [1, 2] * 16
    assert all(gap(agent, c, 1.0, prompt) < CLOSE for c, prompt in zip(completions, prompts, strict=True))


def test_under_4_bit_it_samples_from_the_rounded_weights(recipe, folder):
    pytest.importorskip("bitsandbytes")
    agent = Agent.load(resolve(load_recipe(recipe, {"lora.rank": 4, "compute.load_in_4bit": True})).agent)
    unrounded = Agent.load(resolve(load_recipe(recipe, {"lora.rank": 4, "vllm.mode": "off"})).agent)
    (completion,) = sample(agent, request())
    assert gap(agent, completion) < 0.05 < gap(unrounded, completion)


@pytest.mark.parametrize("rank", [0, 4])
def test_training_takes_steps_and_its_run_plays_without_vllm(recipe, rank, tmp_path, monkeypatch):
    # Groups large enough that a step is not all flat, which would leave it no gradient and no gap to check.
    grpo = {"steps": 3, "tasks_per_step": 2, "group_size": 8, "max_turn_tokens": 6, "learning_rate": 0.003}
    found = drillyard.train(recipe, out=tmp_path / "run", grpo=grpo, lora={"rank": rank}, eval={"episodes": 2})
    run = RunFolder(found.folder)
    assert [row["step"] for row in run.metrics()] == [1, 2, 3]
    assert all(row["grad_norm"] > 0 and row["logprob_gap_max"] < CLOSE for row in run.metrics())
    monkeypatch.setattr("drillyard.engine.agent.VllmSampler.__init__", None)
    assert drillyard.evaluate("tests.toys:Letters", run.path, episodes=2)["results"][0]["episodes"] == 2


def test_while_it_holds_its_weights_the_trainers_may_change(recipe):
    agent = Agent.load(resolve(load_recipe(recipe, {"lora.rank": 4})).agent)
    change_weights(agent.model, 1)
    (before,) = sample(agent, request())
    with agent.sampler.holding():
        change_weights(agent.model, 2)
        (held,) = sample(agent, request())
    (after,) = sample(agent, request())
    assert (held.tokens, held.policy_version) == (before.tokens, 1) and after.policy_version == 2
    assert gap(agent, after) < CLOSE < gap(agent, held)
