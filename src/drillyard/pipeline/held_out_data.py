"""Holding out part of the data, in a run that has no environment: some of its pairs, or else of its conversations."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain

from drillyard.core.episode import Message, text_of
from drillyard.core.errors import InputError
from drillyard.core.held_out import choose_held_out, conversation_names
from drillyard.core.seeds import derive
from drillyard.evaluation.fingerprints import Prompt, as_messages, key_for, prompt_of, prompts_of
from drillyard.pipeline.hold_out import without
from drillyard.training.demonstrations import Demonstration
from drillyard.training.pairs import Pair


def pair_messages(pair: Pair) -> list[Message]:
    return [*as_messages(pair.prompt), *as_messages(pair.chosen, "assistant")]


def answered(messages: Sequence[Message]) -> list[Prompt]:
    """The prompts of the turns that are learned from."""
    return [
        prompt
        for prompt in prompts_of(messages)
        if prompt.length < len(messages) and _is_learned(messages[prompt.length])
    ]


def split_conversations(items: Sequence[Demonstration], seed: int) -> tuple[list[Demonstration], list[Demonstration]]:
    """To train on, and to evaluate. A log of requests repeats a conversation on several lines, which stay together."""
    lines = [[_exchange(prompt, item.messages) for prompt in answered(item.messages)] for item in items]
    names = conversation_names(lines, [own[-1] for own in lines])
    if len(set(names)) < 2:
        raise InputError(
            "warmup.data has one conversation, so none can be held out. Add more, or set eval.episodes = 0."
        )
    held = choose_held_out(names, seed)
    sides: tuple[list[Demonstration], list[Demonstration]] = [], []
    for item, name in zip(items, names, strict=True):
        sides[name in held].append(item)
    return sides


def without_prompts(pairs: Sequence[Pair], held_out: Sequence[Pair], notes: list[str]) -> list[Pair]:
    """`pairs`, less the held-out ones and any other with the prompt of one."""
    own = set(map(id, held_out))
    rest = [pair for pair in pairs if id(pair) not in own]
    prompts, held = ([prompt_of(pair.prompt) for pair in side] for side in (rest, held_out))
    key = key_for([*prompts, *held])
    keys = set(map(key, held))
    return without("dpo.data", rest, {number for number, prompt in enumerate(prompts) if key(prompt) in keys}, notes)


def without_turns(
    items: Sequence[Demonstration], held_out: Sequence[Sequence[Message]], notes: list[str]
) -> list[Demonstration]:
    """`items`, learning nothing from a turn whose prompt is also answered in a held-out conversation."""
    prompts = [answered(item.messages) for item in items]
    held = [prompt for messages in held_out for prompt in answered(messages)]
    key = key_for(chain(held, *prompts))
    keys, kept, count = set(map(key, held)), [], 0
    exchanges = {_exchange(prompt, messages) for messages in held_out for prompt in answered(messages)}
    for item, own in zip(items, prompts, strict=True):
        places = {p.length for p in own if key(p) in keys or _exchange(p, item.messages) in exchanges}
        count += len(places)
        if len(places) < len(own):
            messages = [m | {"weight": 0} if place in places else m for place, m in enumerate(item.messages)]
            kept.append(replace(item, messages=messages))
    if items and not kept:
        raise InputError("Every turn of warmup.data answers a held-out prompt. Add more, or set eval.episodes = 0.")
    if count:
        notes.append(
            f"warmup.data: {count:,} of {sum(map(len, prompts)):,} turns answer a held-out prompt, and are left out."
        )
    return kept


def untrained(conversations: Sequence[Sequence[Message]], trained: Collection[str]) -> list[int]:
    """The numbers of those whose last prompt is new to an earlier run, which `trained` on these fingerprints."""
    last = [(answered(messages) or [prompt_of(messages)])[-1] for messages in conversations]
    key = key_for(last)
    return [number for number, prompt in enumerate(last) if key(prompt) not in trained]


def _exchange(prompt: Prompt, messages: Sequence[Message]) -> str:
    """A prompt and its answer. The system prompt does not count: it may change at each request, as a clock does."""
    reply = messages[prompt.length]
    calls = [call["function"] for call in reply.get("tool_calls", ())]
    return f"{prompt.text} {derive(text_of(reply), json.dumps(calls, sort_keys=True))}"


def _is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0
