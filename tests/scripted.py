"""A sampler whose output the test writes."""

from functools import cache

from drillyard.core.episode import Task
from drillyard.engine.chat.format import ChatFormat
from drillyard.engine.grammar.grammars import Grammars
from drillyard.engine.policy import ModelPolicy
from drillyard.engine.samplers.base import Completion, Sampling
from drillyard.rollout.loop import Rollout

TASK = Task(id="t", seed=3)


class ScriptedSampler:
    """`script` is a list with an entry for each turn, or a function of the request. An entry is text, or token ids."""

    def __init__(self, tokenizer, script):
        self.tokenizer = tokenizer
        self.script = script
        self.seen = []

    async def sample(self, request):
        self.seen.append(list(request.tokens))
        entry = self.script(request) if callable(self.script) else self.script[len(self.seen) - 1]
        tokens = self.tokenizer.encode(entry, add_special_tokens=False) if isinstance(entry, str) else entry
        tokens = tuple(tokens[: request.max_tokens])
        return Completion(tokens=tokens, logprobs=(-1.0,) * len(tokens), policy_version=0)


def scripted_rollout(env, tokenizer, script, *, chat=None, turn_tokens=9999, episode_tokens=99999, **options):
    chat = chat or ChatFormat(tokenizer)
    policy = ModelPolicy(
        chat=chat,
        grammars_on_demand=cache(lambda: Grammars(tokenizer, chat, len(tokenizer))),
        sampler=ScriptedSampler(tokenizer, script),
        sampling=Sampling(),
        max_turn_tokens=turn_tokens,
        max_episode_tokens=episode_tokens,
    )
    return Rollout(make_env=env, policy=policy, **options)


def play(rollout, task=TASK):
    return rollout.episodes([(task, 0)])[0]
