"""A model behind an OpenAI-compatible API, on our own sampler."""

import secrets
from dataclasses import replace
from typing import Any

from drillyard.core.episode import Stop
from drillyard.engine.agent import Agent
from drillyard.engine.policy import ModelPlayer
from drillyard.interop.openai.wire import ApiError, ChatRequest, assistant_message, completion

MOST_REQUESTS = 64


class Hosted:
    """A request's settings replace those with which the model was evaluated. Requests share batches and prefixes."""

    def __init__(self, agent: Agent) -> None:
        self._policy = agent.policy()
        self._grammars = agent.with_grammars().grammars
        self._open = 0

    async def answer(self, _: str, request: ChatRequest) -> dict[str, Any]:
        policy, required = self._policy, request.required()
        if required and not self._grammars:
            raise ApiError("tool_choice needs a grammar, which this model's tokenizer does not allow.")
        if self._open >= MOST_REQUESTS:
            raise ApiError(f"{MOST_REQUESTS} requests are open. Try again soon.", 429, "rate_limit_exceeded")
        given = {key: value for key in ("temperature", "top_p") if (value := getattr(request, key)) is not None}
        policy = replace(
            policy,
            sampling=replace(policy.sampling, **given),
            max_turn_tokens=request.max_completion_tokens or request.max_tokens or policy.max_turn_tokens,
            grammars=self._grammars if required else policy.grammars,
        )
        seed = secrets.randbits(63) if request.seed is None else request.seed % 2**63
        self._open += 1
        try:
            turn = await ModelPlayer(policy, request.offered(), seed, True, required=lambda: required).act(
                request.messages
            )
        except Stop as stop:
            raise ApiError(f"The context length is exceeded: {stop}.", code="context_length_exceeded") from None
        finally:
            self._open -= 1
        usage = len(turn.context_tokens), len(turn.sampled_tokens)
        return completion(
            assistant_message(turn, request), request, cut=turn.cut and not request.stops(turn), usage=usage
        )
