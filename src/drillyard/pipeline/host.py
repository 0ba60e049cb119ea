"""A model behind an OpenAI-compatible API, on our own sampler."""

import json
import logging
import secrets
from dataclasses import replace
from typing import BinaryIO

from drillyard.core.episode import Turn
from drillyard.engine.policy import ModelPlayer, ModelPolicy
from drillyard.interop.openai.chat import assistant_message, is_runnable
from drillyard.interop.openai.messages import with_images
from drillyard.interop.openai.request import ChatRequest


class Hosted:
    """Answers as the exported model does: with no grammar, unless the request asks for one.

    A request's settings replace those of `policy`. Requests share batches and prefixes. Each conversation is added to
    `log`, if there is one, unless its reply was cut off or malformed: no model should be taught that.
    """

    def __init__(self, policy: ModelPolicy, log: BinaryIO | None = None) -> None:
        self._policy = replace(policy, grammars=None)
        self._log = log

    async def answer(self, _: str, request: ChatRequest) -> Turn:
        policy, options = self._policy, request.options()
        if request.temperature is not None:
            policy = replace(policy, sampling=replace(policy.sampling, temperature=request.temperature))
        policy = replace(policy, max_turn_tokens=options.max_tokens or policy.max_turn_tokens)
        seed = secrets.randbits(63) if options.seed is None else 0
        turn = await ModelPlayer(policy, request.offered(), seed, True, options=lambda: options).act(request.messages)
        if self._log and not turn.cut and is_runnable(turn, request):
            _append(self._log, request, turn)
        return turn


def _append(log: BinaryIO, request: ChatRequest, turn: Turn) -> None:
    messages = [*with_images(request.messages), assistant_message(turn, request)]
    line = json.dumps({"messages": messages, "tools": request.offered()}, ensure_ascii=False)
    try:
        log.write(f"{line}\n".encode(errors="replace"))
        log.flush()
    except OSError as error:
        logging.getLogger("drillyard").warning("A conversation could not be added to the log: %s", error)
