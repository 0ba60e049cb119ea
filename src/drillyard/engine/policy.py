"""A language model as a player: a chat format on one side, a sampler on the other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from random import Random
from typing import Any

from drillyard.core.episode import Message, Outcome, Stop, ToolSchema, Turn, text_of
from drillyard.core.seeds import derive
from drillyard.engine.chat.format import ChatFormat
from drillyard.engine.grammar.exploration import Explorer
from drillyard.engine.grammar.frame import Frame, measure
from drillyard.engine.grammar.grammars import Grammars
from drillyard.engine.grammar.trail import Trail, Verbatim, prefix
from drillyard.engine.samplers.base import Constraint, Request, Sampler, Sampling
from drillyard.envs.base import Conductor
from drillyard.envs.session import Session

# In characters. A text too long even at this rate is never tokenized, which would take 300 times its size in memory.
LONGEST_TOKEN = 64


@dataclass(frozen=True, kw_only=True)
class ModelPolicy:
    """`max_episode_tokens` counts everything: the prompt, the replies and the results.

    With `grammars`, calls are held to the tools' schemas, and `exploration` is the share of episodes that explore.
    Those put off calling the `final_tools`. A task that has one of the `trails`, by its id, starts along that.
    """

    chat: ChatFormat
    sampler: Sampler
    sampling: Sampling
    max_turn_tokens: int
    max_episode_tokens: int
    grammars: Grammars | None = None
    grammars_on_demand: Callable[[], Grammars | None] = lambda: None
    exploration: float = 0.0
    final_tools: frozenset[str] = frozenset()
    trails: Mapping[str, Trail] = field(default_factory=dict)

    def join(self, session: Session, seed: int) -> "ModelPlayer":
        env, kwargs = session.env, session.task.data.get("chat_template_kwargs")
        required = (lambda: env.required) if isinstance(env, Conductor) else tuple
        trail = self.trails.get(session.task_id)
        return ModelPlayer(self, session.schemas(), seed, session.takes_replies, kwargs, required, trail)


class ModelPlayer:
    """Keeps the episode's tokens. What was sampled is kept as sampled, never decoded and tokenized again.

    With `replies` a turn may be plain text, unless `required` names tools of which it must call one.
    """

    def __init__(
        self,
        policy: ModelPolicy,
        tools: Sequence[ToolSchema],
        seed: int,
        replies: bool,
        template_kwargs: Mapping[str, Any] | None = None,
        required: Callable[[], Sequence[str]] = tuple,
        trail: Trail | None = None,
    ) -> None:
        self._policy = policy
        self._seed = seed
        self._dialogue = policy.chat.dialogue(tools, template_kwargs)
        self._tokens: list[int] = []
        self._last: Turn | None = None
        self._replies, self._required = replies, required
        self._calls = policy.grammars.calls(tools) if policy.grammars else {}
        self._explores = Random(derive(seed, "explores")).random() < policy.exploration
        self._explorer = Explorer(self._calls, policy.final_tools, derive(seed, "explorer"))
        # The turns that are still to be followed. None once the player is on its own.
        self._trail = list(prefix(trail, derive(seed, "trail"))) if trail else None

    async def act(self, messages: Sequence[Message]) -> Turn:
        policy, last = self._policy, self._last
        characters = sum(len(text_of(message)) for message in messages)
        if characters > LONGEST_TOKEN * policy.max_episode_tokens:
            why = f"the prompt has {characters:,} characters and max_episode_tokens is {policy.max_episode_tokens}"
            raise Stop(Outcome.OUT_OF_TOKENS) if last else Stop(Outcome.PROMPT_TOO_LONG, why)
        if last is None:
            context = self._dialogue.open(messages)
        else:
            context = self._dialogue.follow(last.sampled_tokens, last.reply, messages)
        self._tokens += context
        room = policy.max_episode_tokens - len(self._tokens)
        if room <= 0 and last is None:
            why = f"the prompt has {len(context)} tokens and max_episode_tokens is {policy.max_episode_tokens}"
            raise Stop(Outcome.PROMPT_TOO_LONG, why)
        if room <= 0:
            raise Stop(Outcome.OUT_OF_TOKENS)
        completion = await policy.sampler.sample(
            Request(
                tokens=self._tokens,
                max_tokens=min(room, policy.max_turn_tokens),
                stop_ids=policy.chat.stop_ids,
                seed=self._seed,
                sampling=policy.sampling,
                constraint=self._constraint(messages, tuple(context)),
            )
        )
        self._tokens += completion.tokens
        reply, raw = self._dialogue.parse(completion.tokens)
        self._last = Turn(
            reply=reply,
            raw=raw,
            cut=completion.tokens[-1] not in policy.chat.stop_ids,
            context_tokens=tuple(context),
            sampled_tokens=completion.tokens,
            sampler_logprobs=completion.logprobs,
            policy_version=completion.policy_version,
            exact=completion.exact,
            allowed=completion.allowed,
            grammar=completion.grammar,
        )
        return self._last

    def _constraint(self, heard: Sequence[Message], context: tuple[int, ...]) -> Constraint | None:
        grammars, calls, replies = self._policy.grammars, self._calls, self._replies
        if not (grammars and calls):
            return None
        if self._explores or self._trail is not None:
            self._explorer.see(self._last.reply if self._last else None, heard)
            if self._trail and self._trail[0][0] == context:
                return Verbatim(self._trail.pop(0)[1])
            calls, replies = self._explorer.narrow(replies=replies, branching=self._trail is not None)
            self._trail = None
        if required := self._required():
            narrowed = {name: arguments for name, arguments in calls.items() if name in required}
            calls, replies = narrowed or {name: self._calls[name] for name in required}, False
        return grammars.matcher(self._frame, calls, replies=replies)

    @cached_property
    def _frame(self) -> Frame:
        return measure(self._dialogue)
