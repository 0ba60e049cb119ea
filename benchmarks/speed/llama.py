"""A baseline for sampling alone: llama.cpp's server in fp32, on the turns that Drillyard played."""

import socket
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import httpx
import torch
from tenacity import retry, stop_after_delay, wait_fixed
from transformers import AutoModelForCausalLM, AutoTokenizer

from drillyard.pipeline.export.gguf import FILE, write_gguf

# Each turn's new context, and how many tokens were sampled after it.
Turns = Sequence[tuple[Sequence[int], int]]
# fp32 throughout. On a CPU it is faster without flash attention, and without handing products to a BLAS.
_FLAGS = (
    "--cache-type-k",
    "f32",
    "--cache-type-v",
    "f32",
    "--flash-attn",
    "off",
    "--device",
    "none",
    "--no-op-offload",
)


def sampling(program: str, model: str, episodes: Sequence[Turns]) -> dict[str, Any]:
    """Every episode has a slot, whose prompt cache holds its earlier turns. It goes on from its own samples."""
    longest = max(sum(len(context) + count for context, count in turns) for turns in episodes)
    with TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as probe:
        tokenizer, port = AutoTokenizer.from_pretrained(model), probe.getsockname()[1]
        module, end = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), tokenizer.eos_token_id
        write_gguf(Path(folder), module, tokenizer, {end}, end, "float32")
        probe.close()
        options = {"model": Path(folder, FILE), "host": "127.0.0.1", "port": port, "threads": torch.get_num_threads()}
        options |= {"parallel": len(episodes), "ctx-size": len(episodes) * (longest + 8)}
        command = [program, *(str(part) for name, value in options.items() for part in (f"--{name}", value))]
        with subprocess.Popen([*command, *_FLAGS], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                return {"sampling_seconds": _seconds(f"http://127.0.0.1:{port}", episodes)}
            finally:
                server.kill()


def _seconds(url: str, episodes: Sequence[Turns]) -> float:
    def play(slot: int, turns: Turns) -> None:
        tokens: list[int] = []
        for context, count in turns:
            tokens += context
            body = {"prompt": tokens, "n_predict": count, "ignore_eos": True, "cache_prompt": True, "id_slot": slot}
            body |= {"samplers": ["temperature"], "temperature": 1.0, "seed": slot, "return_tokens": True}
            answer = client.post("/completion", json=body)
            # It refuses to send a reply that is not UTF-8, after it has done the work.
            tokens += [0] * count if "Failed to parse" in answer.text else answer.raise_for_status().json()["tokens"]

    with (
        httpx.Client(base_url=url, timeout=1800, trust_env=False) as client,
        ThreadPoolExecutor(len(episodes)) as slots,
    ):
        retry(stop=stop_after_delay(120), wait=wait_fixed(0.2))(lambda: client.get("/health").raise_for_status())()
        started = perf_counter()
        list(slots.map(play, range(len(episodes)), episodes))
        return perf_counter() - started
