"""What the episode loop asks of whoever plays."""

from collections.abc import Sequence
from typing import Protocol

from drillyard.core.episode import Message, Turn
from drillyard.envs.session import Session


class Player(Protocol):
    """One side of one episode."""

    async def act(self, messages: Sequence[Message]) -> Turn:
        """The next turn, without results, given the messages that are new since the last."""


class Policy(Protocol):
    def join(self, session: Session, seed: int) -> Player:
        """A player for a session that has started. `seed` fixes its randomness."""
