"""A person as the player, at a terminal or through a pipe."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from drillyard.cli.play.typed import read_typed, unfinished
from drillyard.core.episode import Message, Outcome, Stop, Turn
from drillyard.envs.session import Session
from drillyard.envs.tools import BadCall
from drillyard.envs.worker import Worker


@dataclass(frozen=True, kw_only=True)
class HumanPolicy:
    """`ask` shows a prompt and waits for a line, or gives None at the end of input. `object_to` shows a complaint."""

    ask: Callable[[str], str | None]
    object_to: Callable[[str], None]

    def join(self, session: Session, seed: int) -> "HumanPlayer":
        return HumanPlayer(self, session)


class HumanPlayer:
    def __init__(self, policy: HumanPolicy, session: Session) -> None:
        self._policy = policy
        self._session = session

    async def act(self, messages: Sequence[Message]) -> Turn:
        """Waits on a thread of its own, with no time limit, so the environment's connections stay alive."""
        worker = Worker()
        try:
            turn: Turn | None = await worker.call("the person", math.inf, self._turn)
        finally:
            worker.stop()
        if turn is None:
            raise Stop(Outcome.OUT_OF_TURNS)
        return turn

    def _turn(self) -> Turn | None:
        takes_replies = self._session.takes_replies
        while (text := self._entry()) is not None:
            try:
                if text.strip():
                    return Turn(reply=read_typed(text, self._session.tools, takes_replies=takes_replies))
            except BadCall as error:
                self._policy.object_to(str(error))
        return None

    def _entry(self) -> str | None:
        text = self._policy.ask("> ")
        while text is not None and unfinished(text):
            if (line := self._policy.ask("... ")) is None:
                self._policy.object_to("The input ended inside a block, which was not sent.")
                return None
            text += f"\n{line}"
        return text


def read_line(descriptor: int) -> str | None:
    """The next line, or None at the end.

    It reads the descriptor itself: Python aborts at exit if a thread is waiting inside `sys.stdin`.
    """
    try:
        with io.FileIO(descriptor, closefd=False) as stream:
            line = stream.readline()
    except OSError:  # Closed, or the terminal has gone.
        return None
    return line.decode("utf-8-sig", errors="replace").rstrip("\r\n") if line else None
