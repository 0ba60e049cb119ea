"""The workloads, in TRL's own conventions, so that both trainers are handed the very same objects."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image, ImageDraw

import drillyard
from drillyard.pipeline.load import load_recipe
from speed import tool_envs

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
GROUP_SIZE = 8
LORA_RANK = 16
LEARNING_RATE = 1e-5

_NOISE = Random(0)
_WARMUP = load_recipe("ops").warmup
_DISTILL = load_recipe("ops").distill
_THINGS = ["lighthouse", "violin", "glacier", "locksmith", "orchard", "submarine", "comet", "bakery", "falcon", "mill"]
_PLACES = ["Lisbon", "Nairobi", "Osaka", "Quito", "Tromso", "Perth", "Tbilisi", "Dakar", "Cusco", "Hanoi", "Split"]


def jitter(completions: list[Any], **_: Any) -> list[float]:
    """So that no group is flat. Drillyard would skip such a group and TRL would not, and the work would differ."""
    return [1e-3 * _NOISE.random() for _ in completions]


def variety(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """The share of a reply's words that differ: a reward that costs nothing."""
    replies = [completion[0]["content"].split() for completion in completions]
    return [len(set(words)) / max(len(words), 1) for words in replies]


def _log_row(number: int) -> dict[str, Any]:
    rng = Random(number)
    facts = [
        f"On day {rng.randrange(10, 99)} the {rng.choice(_THINGS)} went from {rng.choice(_PLACES)} to "
        f"{rng.choice(_PLACES)}."
        for _ in range(35)
    ]
    request = "Write a long story about these journeys."
    return {"prompt": [{"role": "user", "content": " ".join([*facts, request])}]}


def _story_row(number: int) -> dict[str, Any]:
    request = f"Write a very long story about a {_THINGS[number % len(_THINGS)]}."
    return {"prompt": [{"role": "system", "content": "You write novels."}, {"role": "user", "content": request}]}


def _picture_row(number: int) -> dict[str, Any]:
    rng, picture = Random(number), Image.new("RGB", (256, 256), "white")
    x, y, colour = rng.randrange(150), rng.randrange(150), rng.choice(["red", "green", "blue", "yellow"])
    ImageDraw.Draw(picture).ellipse((x, y, x + 100, y + 100), fill=colour)
    return {"prompt": [{"role": "user", "content": "What colour is the shape?"}], "image": picture, "colour": colour}


def names_colour(completions: list[list[dict[str, str]]], colour: list[str], **_: Any) -> list[float]:
    replies = [completion[0]["content"].lower() for completion in completions]
    return [float(right in reply) for reply, right in zip(replies, colour, strict=True)]


def _pair_row(number: int) -> dict[str, Any]:
    rng, log = Random(number), _log_row(number)["prompt"][0]["content"]
    chosen, rejected = (" ".join(["", *rng.choices(_THINGS + _PLACES, k=20)]) for _ in range(2))
    return {"prompt": " ".join(log.split()[:320]), "chosen": chosen, "rejected": rejected}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """TRL holds all that follows the prompt to `max_tokens`, tool results too. Drillyard holds each turn to it.

    So with tools it must be more than an episode needs, or TRL's episodes are cut short and the work differs.

    With no `reward` the rows are preference pairs, and a step of DPO has as many replies as one of GRPO.
    """

    row: Callable[[int], dict[str, Any]]
    reward: Callable[..., list[float]] | None = None
    max_tokens: int = 0
    max_turns: int = tool_envs.MAX_TURNS
    env: type | None = None
    demonstrations: Callable[[int], list[tool_envs.Conversation]] | None = None
    warmup_steps: int = 0
    model: str = BASE
    teacher: str | None = None
    sees: bool = False
    four_bit: bool = False
    tasks: int = 2
    group_size: int = GROUP_SIZE
    steps: int = 2

    @property
    def text_grpo(self) -> bool:
        return self.reward is not None and not (self.sees or self.teacher)

    @property
    def rewards(self) -> list[Callable[..., list[float]]]:
        return [self.reward, jitter] if self.reward else []

    def rows(self) -> list[dict[str, Any]]:
        """Those of one step. Every step has the same, so that the two trainers meet the same tasks in each."""
        return [self.row(number) for number in range(self.tasks if self.reward else self.tasks * self.group_size // 2)]

    def quick(self) -> "Workload":
        shorter = {"max_turns": 2, "max_tokens": min(self.max_tokens, 96)}
        return replace(self, tasks=1, steps=1, warmup_steps=min(self.warmup_steps, 24), **shorter)


def workloads(spider: str) -> dict[str, Workload]:
    """`spider` is that data set's folder."""
    calls = partial(Workload, reward=tool_envs.score, max_tokens=768)
    known = {
        "multi_turn": calls(
            row=tool_envs.triage_row,
            env=tool_envs.Triage,
            demonstrations=tool_envs.triage_demonstrations,
            warmup_steps=_WARMUP.steps,
        ),
        "two_tools": calls(
            row=tool_envs.switchboard_row,
            env=tool_envs.Switchboard,
            demonstrations=tool_envs.switchboard_demonstrations,
            warmup_steps=24,
        ),
        "spider": calls(
            row=partial(tool_envs.spider_row, spider),
            env=tool_envs.Spider,
            demonstrations=partial(tool_envs.spider_demonstrations, spider),
            warmup_steps=24,
        ),
        "long_prompt": Workload(row=_log_row, reward=variety, max_tokens=64),
        "long_reply": Workload(row=_story_row, reward=variety, max_tokens=256),
        "image": Workload(row=_picture_row, reward=names_colour, max_tokens=16, model=SEEING, sees=True),
        "dpo": Workload(row=_pair_row),
    }
    return known | {"distill": replace(known["multi_turn"], teacher=BASE, group_size=_DISTILL.group_size, steps=1)}


def prompts_digest(prompts: Iterable[Sequence[int]]) -> str:
    """Equal for two trainers only if they showed the model the same first tokens."""
    return sha256(repr(sorted(map(list, prompts))).encode()).hexdigest()[:12]


def make_shallow(workload: Workload, folder: Path) -> dict[str, Any]:
    """Save the model with only the first seventh of its layers."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

    config = AutoConfig.from_pretrained(workload.model)
    for part in (config.text_config, config.vision_config) if workload.sees else (config,):
        part.num_hidden_layers = round(part.num_hidden_layers / 7)
    with TemporaryDirectory(dir=folder.parent) as scratch:
        auto = AutoModelForImageTextToText if workload.sees else AutoModelForCausalLM
        auto.from_pretrained(workload.model, config=config).save_pretrained(saved := Path(scratch, "model"))
        AutoProcessor.from_pretrained(workload.model).save_pretrained(saved)
        saved.rename(folder)
    return {}


def _first_turns(messages: tool_envs.Conversation, count: int) -> tool_envs.Conversation:
    turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[: turns[:count][-1] + 1]


def warm_up(workload: Workload, folder: Path) -> dict[str, Any]:
    """Save the model, once it has been taught the workload's calls in Qwen2.5's template. It is in bf16, as it came."""
    from drillyard.pipeline.stored_model import trained_agent
    from drillyard.runs.folder import RunFolder

    with TemporaryDirectory(dir=folder.parent) as scratch:
        shown, data = (
            workload.demonstrations(workload.warmup_steps * _WARMUP.episodes_per_step),
            Path(scratch, "shown.jsonl"),
        )
        shown = [_first_turns(messages, workload.max_turns) for messages in shown]
        data.write_text("".join(json.dumps(messages) + "\n" for messages in shown), encoding="utf-8")
        run = drillyard.train(
            out=Path(scratch, "run"),
            model=workload.model,
            env=workload.env,
            train_dataset=workload.rows(),
            reward_funcs=workload.reward,
            check=False,
            chat_template=str(files("trl") / "chat_templates" / "qwen2_5.jinja"),
            warmup=_WARMUP.model_dump(exclude={"teacher"})
            | {"data": str(data), "steps": workload.warmup_steps, "stop_early": False},
            grpo={"steps": 0},
            eval={"episodes": 0},
        )
        trained_agent(RunFolder(run.folder)).save(Path(scratch, "model"), merge=True, dtype="bfloat16")
        Path(scratch, "model").rename(folder)
    return {}
