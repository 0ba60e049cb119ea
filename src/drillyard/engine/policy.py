"""A language model as a player: a chat format on one side, a sampler on the other."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from drillyard.core.episode import Message, Outcome, Stop, ToolSchema, Turn
from drillyard.core.errors import InputError, RunError
from drillyard.core.seeds import derive
from drillyard.engine.answers import early_end, token_texts
from drillyard.engine.chat.format import ChatFormat, Dialogue
from drillyard.engine.grammar.grammars import Grammars
from drillyard.engine.grammar.layout import CallLayout, measure_layout
from drillyard.engine.grammar.rules import Calls
from drillyard.engine.samplers.base import Constraint, Request, Sampler, Sampling
from drillyard.envs.requests import Answer, Refusal, TurnOptions, options_of
from drillyard.envs.session import Session

# In characters. A text too long even at this rate is never tokenized, which would take 300 times its size in memory.
LONGEST_TOKEN = 64
# More characters than this are tokenized on a thread, so that other episodes and requests go on meanwhile.
_LONG_TEXT = 50_000


@dataclass(frozen=True, kw_only=True)
class ModelPolicy:
    """`max_episode_tokens` counts everything: the prompt, the replies and the results.

    With `grammars`, calls are held to the tools' schemas.
    Without them, only a request that asks for a grammar is held to one of the `grammars_on_demand`.
    """

    chat: ChatFormat
    sampler: Sampler
    sampling: Sampling
    max_turn_tokens: int
    max_episode_tokens: int
    grammars: Grammars | None = None
    grammars_on_demand: Callable[[], Grammars | None] = lambda: None

    def join(self, session: Session, seed: int) -> "ModelPlayer":
        kwargs = session.task.data.get("chat_template_kwargs")
        options = partial(options_of, session.env)
        return ModelPlayer(self, session.schemas(), seed, session.takes_replies, kwargs, options)


class ModelPlayer:
    """Keeps the episode's tokens. What was sampled is kept as sampled, never decoded and tokenized again.

    With `replies` a turn may be plain text. Where a turn is a request to an API, `options` gives what it asks for.
    """

    def __init__(
        self,
        policy: ModelPolicy,
        tools: Sequence[ToolSchema],
        seed: int,
        replies: bool,
        template_kwargs: Mapping[str, Any] | None = None,
        options: Callable[[], TurnOptions | None] = lambda: None,
    ) -> None:
        self._policy = policy
        self._seed = seed
        self._tools, self._template_kwargs = tools, template_kwargs
        self._tokens: list[int] = []
        self._last: Turn | None = None
        self._replies, self._options = replies, options

    async def act(self, messages: Sequence[Message]) -> Turn:
        policy, options = self._policy, self._options()
        try:
            context = await self._hear(messages)
            request = self._request(options or TurnOptions())
        except (InputError, RunError) as error:
            if options is None:
                raise
            raise Refusal(Outcome.ENV_ERROR, str(error)) from error
        completion = await policy.sampler.sample(request)
        count = early_end(self._dialogue, completion.tokens, options) if options else None
        tokens = completion.tokens[:count]
        reply, raw = self._dialogue.parse(tokens)
        fields: dict[str, Any] = {
            "reply": reply,
            "raw": raw,
            "cut": count is None and tokens[-1] not in policy.chat.stop_ids,
            "context_tokens": context,
            "sampled_tokens": tokens,
            "sampler_logprobs": completion.logprobs[:count],
            "policy_version": completion.policy_version,
            "exact": completion.exact,
            "allowed": completion.allowed[:count],
            # The trainer wants this for all of an episode's turns, or for none.
            "grammar": completion.grammar[:count] if policy.grammars and self._tools else (),
        }
        if options is None:
            self._last = Turn(**fields)
        else:
            written = [token for token in tokens if token not in policy.chat.stop_ids] if options.logprobs else []
            self._last = Answer(
                **fields,
                prompt_tokens=len(self._tokens),
                completion_tokens=len(tokens),
                logprobs=tuple(zip(token_texts(self._dialogue, written), completion.logprobs, strict=False)),
                trimmed=count is not None,
            )
        self._tokens += tokens
        return self._last

    async def _hear(self, messages: Sequence[Message]) -> tuple[int, ...]:
        """Add the messages' tokens and return them, or stop if they leave no room for a reply."""
        last, limit = self._last, self._policy.max_episode_tokens
        shown = [*messages, *(() if last else self._tools)]
        characters = sum(len(str(value)) for each in shown for value in each.values())
        too_long = f"the prompt has {{}} and max_episode_tokens is {limit}".format
        if characters > LONGEST_TOKEN * limit:
            if last and self._options() is None:
                raise Stop(Outcome.OUT_OF_TOKENS)
            raise Refusal(Outcome.PROMPT_TOO_LONG, too_long(f"{characters:,} characters"))
        if last is None:
            render = partial(self._dialogue.open, messages)
        else:
            render = partial(self._dialogue.follow, last.sampled_tokens, last.reply, messages)
        context = await asyncio.to_thread(render) if characters > _LONG_TEXT else render()
        self._tokens += context
        if len(self._tokens) >= limit:
            raise (
                Stop(Outcome.OUT_OF_TOKENS)
                if last
                else Stop(Outcome.PROMPT_TOO_LONG, too_long(f"{len(context)} tokens"))
            )
        return tuple(context)

    def _request(self, options: TurnOptions) -> Request:
        policy = self._policy
        room = policy.max_episode_tokens - len(self._tokens)
        return Request(
            tokens=self._tokens,
            max_tokens=min(room, policy.max_turn_tokens, options.max_tokens or room),
            stop_ids=policy.chat.stop_ids,
            seed=self._seed if options.seed is None else derive(self._seed, options.seed),
            sampling=policy.sampling if options.top_p is None else replace(policy.sampling, top_p=options.top_p),
            constraint=self._constraint(options),
        )

    def _constraint(self, options: TurnOptions) -> Constraint | None:
        guided = bool(self._policy.grammars and self._tools)
        if not (guided or options.required or options.json_schema is not None or (options.strict and self._grammars)):
            return None
        if not self._grammars:
            key = "tool_choice" if options.required else "response_format"
            raise InputError(f"{key} needs a grammar, and there is none with vLLM or with a tokenizer like this one.")
        calls, replies, several = self._calls, self._replies, options.several_calls
        if options.required:
            narrowed = {name: arguments for name, arguments in calls.items() if name in options.required}
            calls, replies = narrowed or {name: self._calls[name] for name in options.required}, False
        json_reply = options.json_schema if replies else None
        return self._grammars.matcher(self._layout, calls, replies=replies, several=several, json_reply=json_reply)

    # These wait for the first turn, which refuses tools that are too long before any work is done on them.

    @cached_property
    def _dialogue(self) -> Dialogue:
        return self._policy.chat.dialogue(self._tools, self._template_kwargs)

    @cached_property
    def _grammars(self) -> Grammars | None:
        return self._policy.grammars or self._policy.grammars_on_demand()

    @cached_property
    def _calls(self) -> Calls:
        return self._grammars.calls(self._tools) if self._grammars else {}

    @cached_property
    def _layout(self) -> CallLayout:
        return measure_layout(self._dialogue)
