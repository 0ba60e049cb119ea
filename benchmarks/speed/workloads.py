"""The workloads, in TRL's own conventions, so that both trainers are handed the very same objects."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image, ImageDraw

import drillyard
from drillyard.core.episode import Task
from drillyard.envs.ops.env import Ops
from drillyard.pipeline.load import load_recipe
from drillyard.rollout.loop import Rollout
from drillyard.rollout.scripted import ScriptedPolicy

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
GROUP_SIZE = 8
LORA_RANK = 16
LEARNING_RATE = 1e-5
MAX_TURNS = 6

_WARMUP = load_recipe("ops").warmup
_THINGS = ["lighthouse", "violin", "glacier", "locksmith", "orchard", "submarine", "comet", "bakery", "falcon", "mill"]
_PLACES = ["Lisbon", "Nairobi", "Osaka", "Quito", "Tromso", "Perth", "Tbilisi", "Dakar", "Cusco", "Hanoi", "Split"]


class Triage:
    """Easy `ops` with all its tools but `finish`: a reply ends the episode, because that is how TRL's loop ends.

    The tools have no return types. TRL would add those to their schemas, and so have longer prompts than Drillyard.
    """

    max_turns = MAX_TURNS

    def reset(self, seed: int, **_: Any) -> str:
        self._ops = Ops()
        return self._ops.reset(Task(id=str(seed), seed=seed))

    def read_runbook(self):
        """Read the team's conventions."""
        return self._ops.read_runbook()

    def list_channels(self):
        """List the chat channels."""
        return self._ops.list_channels()

    def list_tickets(self):
        """List the open tickets."""
        return self._ops.list_tickets()

    def list_commits(self, service: str):
        """List a service's commits.

        Args:
            service: The service.
        """
        return self._ops.list_commits(str(service))

    def page(self, person: str, commit: str):
        """Page someone about a commit.

        Args:
            person: The person.
            commit: The commit.
        """
        return self._ops.page(str(person), str(commit))

    def create_ticket(self, service: str, label: str, priority: str, owner: str):
        """File a bug ticket.

        Args:
            service: The service.
            label: The label.
            priority: The priority.
            owner: The owner.
        """
        return self._ops.create_ticket(str(service), str(label), str(priority), str(owner))

    def post_message(self, channel: str, text: str):
        """Post in a channel.

        Args:
            channel: The channel.
            text: The message.
        """
        return self._ops.post_message(str(channel), str(text))

    def _score(self) -> float:
        self._ops.finish()
        return sum(self._ops.reward().values())


def triage_reward(environments: list[Triage], **_: Any) -> list[float]:
    return [environment._score() for environment in environments]


def variety(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """The share of a reply's words that differ: cheap, and never flat."""
    replies = [completion[0]["content"].split() for completion in completions]
    return [len(set(words)) / max(len(words), 1) for words in replies]


def _triage_row(number: int) -> dict[str, Any]:
    return {"prompt": [{"role": "system", "content": Ops.system}, {"role": "user", "content": ""}], "seed": number}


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
    """A little is taken off for each character, so that a group is seldom flat."""
    replies = [completion[0]["content"].lower() for completion in completions]
    return [(right in reply) - len(reply) / 1000 for reply, right in zip(replies, colour, strict=True)]


def _pair_row(number: int) -> dict[str, Any]:
    rng, log = Random(number), _log_row(number)["prompt"][0]["content"]
    chosen, rejected = (" ".join(["", *rng.choices(_THINGS + _PLACES, k=20)]) for _ in range(2))
    return {"prompt": " ".join(log.split()[:320]), "chosen": chosen, "rejected": rejected}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """TRL holds all that follows the prompt to `max_tokens`. Drillyard holds each turn to it, so never does less.

    With no `reward` the rows are preference pairs, and a step of DPO has as many replies as one of GRPO.
    """

    row: Callable[[int], dict[str, Any]]
    reward: Callable[..., list[float]] | None = None
    max_tokens: int = 0
    env: type | None = None
    base: str = BASE

    @property
    def text_grpo(self) -> bool:
        return self.reward is not None and self.base == BASE

    def rows(self, tasks: int) -> list[dict[str, Any]]:
        return [self.row(number) for number in range(tasks if self.reward else tasks * GROUP_SIZE // 2)]

    def model(self, cache: Path) -> str:
        return self.base if self.env is None else str(_warmed(cache / "warmed"))


WORKLOADS = {
    "multi_turn": Workload(row=_triage_row, reward=triage_reward, max_tokens=320, env=Triage),
    "long_prompt": Workload(row=_log_row, reward=variety, max_tokens=64),
    "long_reply": Workload(row=_story_row, reward=variety, max_tokens=256),
    "image": Workload(row=_picture_row, reward=names_colour, max_tokens=16, base=SEEING),
    "dpo": Workload(row=_pair_row),
}


def _warmed(folder: Path) -> Path:
    """The base model after the quickstart's warm-up, in Qwen2.5's template. Made once, from tasks not timed."""
    if not folder.exists():
        from drillyard.pipeline.trained import trained_agent
        from drillyard.runs.folder import RunFolder

        with TemporaryDirectory() as scratch:
            data = Path(scratch, "novice.jsonl")
            data.write_text("".join(json.dumps(messages) + "\n" for messages in _demonstrations()), encoding="utf-8")
            run = drillyard.train(
                out=Path(scratch, "run"),
                model=BASE,
                env=Triage,
                train_dataset=WORKLOADS["multi_turn"].rows(4),
                reward_funcs=triage_reward,
                check=False,
                chat_template=str(files("trl") / "chat_templates" / "qwen2_5.jinja"),
                warmup=_WARMUP.model_dump() | {"data": str(data)},
                grpo={"steps": 0},
                eval={"episodes": 0},
            )
            trained_agent(RunFolder(run.folder)).save(folder, merge=True)
    return folder


def _demonstrations() -> list[list[dict[str, Any]]]:
    plays = [
        (task, task.seed) for task in Ops().tasks("train")[1000 : 1000 + _WARMUP.steps * _WARMUP.episodes_per_step]
    ]
    episodes = Rollout(make_env=Ops, policy=ScriptedPolicy("novice")).episodes(plays)
    # The last two messages are the call of `finish` and its result.
    return [[*episode.messages()[:-2], {"role": "assistant", "content": "Done."}] for episode in episodes]
