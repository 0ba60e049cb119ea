"""A language model as a player: a chat format on one side, a sampler on the other."""

from collections.abc import Sequence
from dataclasses import dataclass

from drillyard.chat.format import ChatFormat
from drillyard.envs.session import Session
from drillyard.episode import Message, Outcome, Turn
from drillyard.policies.base import Stop
from drillyard.samplers.base import Request, Sampler, Sampling


@dataclass(frozen=True, kw_only=True)
class ModelPolicy:
    """`max_episode_tokens` counts everything: the prompt, the replies and the results."""

    chat: ChatFormat
    sampler: Sampler
    sampling: Sampling
    max_turn_tokens: int
    max_episode_tokens: int

    def join(self, session: Session, seed: int) -> "ModelPlayer":
        return ModelPlayer(self, session, seed)


class ModelPlayer:
    """Keeps the episode's tokens. What was sampled is kept as sampled, never decoded and tokenized again."""

    def __init__(self, policy: ModelPolicy, session: Session, seed: int) -> None:
        self._policy = policy
        self._seed = seed
        self._dialogue = policy.chat.dialogue(session.schemas(), session.task.data.get("chat_template_kwargs"))
        self._tokens: list[int] = []
        self._last: Turn | None = None

    async def act(self, messages: Sequence[Message]) -> Turn:
        policy, last = self._policy, self._last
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
        )
        return self._last
