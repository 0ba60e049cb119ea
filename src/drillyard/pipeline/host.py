"""A model behind an OpenAI-compatible API, on our own sampler."""

import asyncio
import json
import logging
import secrets
from dataclasses import replace
from typing import BinaryIO

from drillyard.core.episode import Turn
from drillyard.engine.policy import ModelPlayer, ModelPolicy
from drillyard.envs.logs import is_readable
from drillyard.interop.openai.chat import assistant_message, is_runnable
from drillyard.interop.openai.messages import with_images
from drillyard.interop.openai.request import ChatRequest


class Hosted:
    """Answers as the exported model does: with no grammar, unless the request asks for one.

    A request's settings replace those of `policy`. Requests share batches and prefixes. Each conversation is added to
    `log`, if there is one, unless its reply is one that no model should be taught, such as one that was cut off.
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
        if self._log and (line := await asyncio.to_thread(_log_line, request, turn)):
            _append(self._log, line)
        return turn


def _log_line(request: ChatRequest, turn: Turn) -> str | None:
    """Only a line that the log's reader takes, since it refuses the whole file for one that it does not.

    If the fault is in the earlier turns that the client sent, they get a weight of 0: they are context, and not taught.
    """
    if turn.cut or not is_runnable(turn, request):
        return None
    history = list(with_images(request.messages))
    as_context = [message | {"weight": 0} if message["role"] == "assistant" else message for message in history]
    for earlier in (history, as_context):
        row = {"messages": [*earlier, assistant_message(turn, request)], "tools": request.offered()}
        line = json.dumps(row, ensure_ascii=False)
        if is_readable(json.loads(line)):
            return line
    return None


def _append(log: BinaryIO, line: str) -> None:
    try:
        log.write(f"{line}\n".encode(errors="replace"))
        log.flush()
    except OSError as error:
        logging.getLogger("drillyard").warning("A conversation could not be added to the log: %s", error)
