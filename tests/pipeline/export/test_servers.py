"""A GGUF export under the real Ollama and llama-server, each started here on this machine's loopback address."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from random import Random

import httpx
import pytest
import torch
from tokenizers import models
from transformers import LlamaConfig, LlamaForCausalLM

from drillyard.core.episode import Reply
from drillyard.engine.chat.format import ChatFormat
from drillyard.engine.samplers.base import Sampling
from drillyard.engine.spec import Decoding
from drillyard.pipeline.export.gguf import FILE, write_gguf
from drillyard.pipeline.export.modelfile import modelfile
from tests.engine.chat.kit import call, result, schema, source, tokenizer_for, user

pytestmark = pytest.mark.slow

FORMATS = {
    "smollm2": {},
    "gemma": {},
    "qwen2_5": {},
    "qwen3": {"enable_thinking": False},
    "llama3_1": {},
    "llama3_2": {},
}
DECODING = Decoding(sampling=Sampling(temperature=0), max_turn_tokens=64, max_episode_tokens=8192, grammar=False)

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
# Schemas that Ollama's types can hold, each with a value.
FIELDS = [
    (TEXT, 'a "b", c: <d> & é\\u003c\n'),
    (TEXT | {"description": "Where,  and\n when: <é>."}, ""),
    (TEXT | {"enum": ["low", "a<b"]}, "low"),
    (INTEGER | {"description": "How many."}, -3),
    ({"type": "number"}, 2.5),
    ({"type": ["boolean", "null"]}, None),
    ({"anyOf": [TEXT, {"type": "null"}]}, "x"),
    ({"anyOf": [INTEGER, TEXT]}, 1),
    ({"type": "array", "items": TEXT}, ["a", "b"]),
    ({"type": "array"}, []),
    ({"type": "array", "items": {"properties": {"n": INTEGER, "s": TEXT}, "required": ["n"], "type": "object"}}, [{}]),
    ({"type": "object", "properties": {"z": TEXT, "a": INTEGER}, "required": ["z"]}, {"a": 1, "z": "y"}),
    ({"description": "Anything."}, True),
]
TEXTS = ["Hello", 'Two "lines",\n<b>é</b> {{ x }}', "[1, 2]"]
CALLS = (call("math.gcd", a=4, b=6), call("math.gcd", a=1, b=2))
GCD = schema("math.gcd", "The divisor.", ["a", "b"], a=INTEGER, b=INTEGER)


def conversation(seed, with_tools, most_calls=3):
    """Required arguments come first and the others by name, since Ollama keeps no other order."""
    rng, tools, calls = Random(seed), [], []
    for name in rng.sample(["math.gcd", "find", "get-it"], rng.randint(1, 3)) if with_tools else ():
        required, optional = rng.sample("zyx", rng.randint(1, 3)), sorted(rng.sample("abc", rng.randint(0, 3)))
        fields = {key: rng.choice(FIELDS) for key in required + optional}
        tools.append(schema(name, rng.choice(TEXTS), required, **{key: field for key, (field, _) in fields.items()}))
        calls.append(call(name, **{key: value for key, (_, value) in fields.items()}))
    messages = [{"role": "system", "content": rng.choice(TEXTS)}] * rng.randint(0, 1) + [user(rng.choice(TEXTS))]
    for _ in range(rng.randint(0, 3)):
        made = tuple(rng.choices(calls, k=rng.randint(0, most_calls))) if calls else ()
        messages.append(Reply(text=rng.choice([*TEXTS, *[""] * 3 * bool(made)]), calls=made).message())
        messages += [result(rng.choice(TEXTS)) for _ in made]
        messages += [user(rng.choice(TEXTS))] * (not made or rng.random() < 0.3)
    return messages, tools


def export(folder, name, tools=(), calls=CALLS):
    """A model whose every token is one that spells `calls` whole. Returns a function that gives its trained prompts."""
    tokenizer = tokenizer_for(source(name))
    chat = ChatFormat(tokenizer, template_kwargs=FORMATS[name])

    def prompt(messages, tools):
        return tokenizer.decode(chat.dialogue(tools).open(messages))

    served = tokenizer_for(source(name))
    served.chat_template = chat.template
    # llama.cpp wants at least one merge.
    vocabulary = served.backend_tokenizer.get_vocab(with_added_tokens=True)
    served.backend_tokenizer.model = models.BPE(vocabulary | {"QQ": len(vocabulary)}, [("Q", "Q")])
    served.add_tokens([chat.dialogue([GCD]).spelled(Reply(calls=calls))])
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    module = LlamaForCausalLM(LlamaConfig(vocab_size=len(served), **shape)).requires_grad_(False)
    for key, weight in module.named_parameters():
        weight.copy_(torch.tensor("embed" in key or "norm" in key))
    module.lm_head.weight[-1] = 0.01  # Too little to win by, unless decoding is greedy.
    write_gguf(folder, module, served, chat.end_id, DECODING)
    (folder / "Modelfile").write_text(modelfile(FILE, chat, tokenizer, DECODING, tools), encoding="utf-8")
    return prompt


@contextmanager
def serving(program, arguments, health, **environment):
    """`{port}` in the arguments and the environment stands for a free one."""
    if not shutil.which(program):
        pytest.skip(f"{program} is not on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {key: value.format(port=port) for key, value in environment.items()}
    command = [program, *(argument.replace("{port}", str(port)) for argument in arguments)]
    with (
        subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            for _ in range(600):
                with suppress(httpx.TransportError):
                    if server.poll() is not None or client.get(health).is_success:
                        break
                time.sleep(0.1)
            yield client, environment
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("ollama"))
    settings = {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": "127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with serving("ollama", ["serve"], "/api/version", OLLAMA_MAX_LOADED_MODELS="1", **settings) as started:
        yield started


def answer(client, path, **request):
    response = client.post(path, json=request)
    assert response.is_success, response.text
    return response.json()


@pytest.mark.parametrize("name", FORMATS)
def test_ollama_writes_the_trained_prompts_and_sees_the_calls(ollama, tmp_path, name):
    (client, environment), prompt = ollama, export(tmp_path, name)
    subprocess.run(["ollama", "create", name], cwd=tmp_path, env=environment, check=True, capture_output=True)
    request = {"model": name, "stream": False, "options": {"num_predict": 1, "num_thread": 1}}
    for seed in range(24):
        messages, tools = conversation(seed, with_tools=seed % 6)
        found = answer(client, "/api/chat", messages=messages, tools=tools, _debug_render_only=True, **request)
        assert found["_debug_info"]["rendered_template"] == prompt(messages, tools), seed
    said = answer(client, "/api/chat", messages=[user("Hi")], tools=[GCD], **request)["message"]
    assert [call(c["function"]["name"], **c["function"]["arguments"]) for c in said["tool_calls"]] == list(CALLS)
    assert client.get("/api/ps").json()["models"][0]["context_length"] == DECODING.max_episode_tokens


def test_ollama_writes_a_schemas_keys_in_the_order_of_training(ollama, tmp_path):
    tools = [schema("f", "Do.", ["a"], a={"description": "A.", "enum": ["x"], "type": "string"})]
    (client, environment), prompt = ollama, export(tmp_path, "qwen2_5", tools)
    subprocess.run(["ollama", "create", "sorted"], cwd=tmp_path, env=environment, check=True, capture_output=True)
    found = answer(client, "/api/chat", model="sorted", messages=[user("Hi")], tools=tools, _debug_render_only=True)
    assert found["_debug_info"]["rendered_template"] == prompt([user("Hi")], tools)


@pytest.mark.parametrize("name", ["smollm2", "gemma", "qwen3", "llama3_2"])
def test_llama_server_writes_the_trained_prompts_and_sees_the_calls(tmp_path, name):
    calls = CALLS[:1] if name == "llama3_2" else CALLS  # Its template refuses more.
    prompt = export(tmp_path, name, calls=calls)
    arguments = ["-m", str(tmp_path / FILE), "--host", "127.0.0.1", "--port", "{port}", "-t", "1", "-np", "1"]
    with serving("llama-server", arguments, "/health") as (client, _):
        for seed in range(24):
            messages, tools = conversation(seed, with_tools=seed % 6, most_calls=len(calls))
            found = answer(client, "/apply-template", messages=messages, tools=tools)
            assert found["prompt"] == prompt(messages, tools), seed
        reply = answer(client, "/v1/chat/completions", messages=[user("Hi")], tools=[GCD], max_tokens=1)
        assert client.get("/props").json()["default_generation_settings"]["n_ctx"] == DECODING.max_episode_tokens
    functions = [made["function"] for made in reply["choices"][0]["message"]["tool_calls"]]
    assert [call(f["name"], **json.loads(f["arguments"])) for f in functions] == list(calls)
