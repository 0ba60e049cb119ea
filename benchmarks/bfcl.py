"""Scores a served model on BFCL's single-turn categories, greedily, with BFCL's own prompts and checker.

Run it in a virtual environment that has `bfcl-eval`, against `drillyard host` or `llama-server`:

    python benchmarks/bfcl.py http://127.0.0.1:8000/v1 --out replies.jsonl
"""

import argparse
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from bfcl_eval.constants.enums import Language, ModelStyle
from bfcl_eval.constants.model_config import MODEL_CONFIG_MAPPING
from bfcl_eval.constants.type_mappings import GORILLA_TO_OPENAPI
from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker
from bfcl_eval.model_handler.utils import convert_to_tool
from bfcl_eval.utils import load_dataset_entry, load_ground_truth_entry
from openai import APIStatusError, OpenAI

CATEGORIES = ("multiple", "simple_python", "parallel", "parallel_multiple", "irrelevance")
MAX_TOKENS = 512
# BFCL writes `math.gcd` as `math_gcd` for OpenAI's API. Its checker learns of that from a model's name.
CHECKED_AS = next(name for name, config in MODEL_CONFIG_MAPPING.items() if config.underscore_to_dot and "_" not in name)


def ask(client: OpenAI, model: str, entry: dict[str, Any]) -> dict[str, Any]:
    """A request that the server refuses counts as a wrong answer, and is counted apart too."""
    tools = convert_to_tool(entry["function"], GORILLA_TO_OPENAPI, ModelStyle.OPENAI_COMPLETIONS)
    reply = {"id": entry["id"], "tools": [tool["function"]["name"] for tool in tools], "text": "", "calls": []}
    try:
        answer = client.chat.completions.create(
            model=model,
            messages=entry["question"][0],
            tools=tools,
            temperature=0,
            max_tokens=MAX_TOKENS,
            parallel_tool_calls=True,
        )
    except APIStatusError as error:
        return reply | {"refused": error.message}
    message = answer.choices[0].message
    calls = [[call.function.name, call.function.arguments] for call in message.tool_calls or ()]
    return reply | {"text": message.content or "", "calls": calls}


def fault(category: str, entry: dict[str, Any], truth: Any, reply: dict[str, Any]) -> str | None:
    """What is wrong with the reply, if anything."""
    if "refused" in reply:
        return "refused"
    if category == "irrelevance":
        # Stricter than BFCL, for which a call that cannot be read is no call.
        shaped = re.search(r'tool_call|"(name|arguments)"\s*:|\w\(\w+=', reply["text"])
        named = any(f"{name}(" in reply["text"] for name in reply["tools"])
        return "called" if reply["calls"] else "shaped like a call" if shaped or named else None
    try:
        calls = [{name: dict(json.loads(arguments))} for name, arguments in reply["calls"]]
    except (ValueError, TypeError):
        return "unreadable arguments"
    if not calls:
        return "no call"
    verdict = ast_checker(entry["function"], calls, truth, Language.PYTHON, category, CHECKED_AS)
    return None if verdict["valid"] else verdict["error_type"]


def wilson(right: int, total: int, z: float = 1.96) -> dict[str, float]:
    centre = (right + z * z / 2) / (total + z * z)
    half = z * math.sqrt(right * (total - right) / total + z * z / 4) / (total + z * z)
    return {"mean": right / total, "low": centre - half, "high": centre + half}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the server, up to /v1")
    parser.add_argument("--category", action="append", choices=CATEGORIES, help="default: all")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--out", type=argparse.FileType("x", encoding="utf-8"), help="a new file for the replies")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    client = OpenAI(base_url=options.url, api_key="none", timeout=1800)
    model, results = client.models.list().data[0].id, {}
    for category in options.category or CATEGORIES:
        entries = load_dataset_entry(category)
        answers = [] if category == "irrelevance" else load_ground_truth_entry(category)
        truths, faults = {answer["id"]: answer["ground_truth"] for answer in answers}, []
        with ThreadPoolExecutor(options.concurrency) as pool:
            for entry, reply in zip(entries, pool.map(partial(ask, client, model), entries), strict=True):
                faults.append(fault(category, entry, truths.get(entry["id"]), reply))
                if options.out:
                    print(json.dumps(reply | {"fault": faults[-1]}), file=options.out, flush=True)
        right, refused = wilson(faults.count(None), len(faults)), faults.count("refused")
        results[category] = {"n": len(faults), "refused": refused, "right": right}
        if not options.json:
            interval = f"{right['mean']:.1%} [{right['low']:.1%}, {right['high']:.1%}]"
            print(f"{category:<18} {interval} of {len(faults)}, {refused} refused", flush=True)
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
