"""The routes of `vllm serve` that Drillyard uses, on loopback, over a model that stock transformers and peft load."""

import json
import threading
from contextlib import contextmanager
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


class StandIn:
    """`answers` overrides a route with a function from the body to (status, JSON), or to None for the usual answer."""

    def __init__(self, folder):
        self.name, self.url, self.key = folder, None, None
        self.base = AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.adapters, self.answers, self.calls = {}, {}, []
        self.mode, self.max_rank, self.length = "processed_logprobs", 8, 2048

    def answer(self, method, route, body):
        self.calls.append((route, body))
        if route in self.answers and (answer := self.answers[route](body)):
            return answer
        match method, route:
            case "GET", "/v1/models":
                adapters = [{"id": name, "parent": self.name} for name in self.adapters]
                return 200, {"data": [{"id": self.name, "root": self.name, "max_model_len": self.length}, *adapters]}
            case "GET", "/server_info":
                lora = self.max_rank and {"max_lora_rank": self.max_rank}
                return 200, {"vllm_config": {"model_config": {"logprobs_mode": self.mode}, "lora_config": lora}}
            case "POST", "/collective_rpc" if body["method"] == "reload_weights":
                for file in Path(body["kwargs"]["weights_path"]).glob("*.safetensors"):
                    assert not self.base.load_state_dict(load_file(file), strict=False).unexpected_keys
                return 200, {"results": [None]}
            case "POST", "/v1/load_lora_adapter":
                self.adapters[body["lora_name"]] = PeftModel.from_pretrained(deepcopy(self.base), body["lora_path"])
                return 200, "Success"
            case "POST", "/v1/unload_lora_adapter":
                return (200, "Success") if self.adapters.pop(body["lora_name"], None) else (404, "No such adapter")
            case "POST", "/reset_prefix_cache":
                return 200, {"success": True}
            case "GET", "/tokenizer_info":
                return 200, {"chat_template": self.tokenizer.init_kwargs.get("chat_template")}
            case "POST", "/detokenize":
                assert len(body["tokens"]) <= self.length
                return 200, {"prompt": self.tokenizer.decode(body["tokens"])}
            case "POST", "/v1/completions" if "prompt_logprobs" in body:
                return self.score(body)
            case "POST", "/v1/completions":
                return 200, {"choices": [self.complete(body)]}
        return 405, {"detail": "Method Not Allowed"}

    @torch.no_grad()
    def score(self, body):
        """Each position after the first has the prompt's own token, and then the top k. No temperature applies."""
        prompt, count = body["prompt"], body["prompt_logprobs"]
        assert body["model"] == self.name and len(prompt) + body["max_tokens"] <= self.length
        if count > 20:
            why = f"Requested prompt logprobs of {count}, which is greater than max allowed: 20"
            return 400, {"error": {"message": why}}
        if max(prompt) >= self.base.config.vocab_size:
            return 400, {"error": {"message": f"Token id {max(prompt)} is out of vocabulary"}}
        logits = self.base(torch.tensor([prompt])).logits[0, :-1]
        positions = [
            {token: {"logprob": row[token].item()} for token in (own, *row.topk(count).indices.tolist())}
            for own, row in zip(prompt[1:], logits if "logits" in self.mode else logits.log_softmax(1), strict=True)
        ]
        return 200, {"choices": [{"prompt_logprobs": [None, *positions]}]}

    @torch.no_grad()
    def complete(self, body):
        model = self.base if body["model"] == self.name else self.adapters[body["model"]]
        generator, tokens, logprobs = torch.Generator().manual_seed(body["seed"]), [], []
        while len(tokens) < body["max_tokens"] and not set(tokens) & set(body["stop_token_ids"]):
            raw = model(torch.tensor([body["prompt"] + tokens])).logits[0, -1]
            logits = raw / (body["temperature"] or 1.0)
            if body["top_k"]:
                logits[logits < logits.topk(body["top_k"]).values[-1]] = -torch.inf
            drawn = torch.multinomial(logits.softmax(-1), 1, generator=generator)
            tokens.append(int(drawn if body["temperature"] else logits.argmax()))
            logprobs.append((raw if self.mode == "raw_logprobs" else logits).log_softmax(-1)[tokens[-1]].item())
        return {"token_ids": tokens, "logprobs": None if body["logprobs"] is None else {"token_logprobs": logprobs}}


@contextmanager
def standing_in(folder):
    standin, lock = StandIn(folder), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            status, answer = 401, {"error": "Unauthorized"}
            if standin.key is None or self.headers.get("Authorization") == f"Bearer {standin.key}":
                with lock:
                    status, answer = standin.answer(self.command, self.path.partition("?")[0], body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        standin.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield standin
        finally:
            server.shutdown()
