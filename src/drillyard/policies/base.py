"""What the episode loop asks of whoever plays."""

from collections.abc import Sequence
from typing import Protocol

from drillyard.envs.session import Session
from drillyard.episode import Message, Outcome, Turn


class Stop(Exception):
    """Raised by a player that cannot take another turn."""

    def __init__(self, outcome: Outcome, why: str = "") -> None:
        super().__init__(why)
        self.outcome = outcome


class Player(Protocol):
    """One side of one episode."""

    async def act(self, messages: Sequence[Message]) -> Turn:
        """The next turn, without results, given the messages that are new since the last."""


class Policy(Protocol):
    def join(self, session: Session, seed: int) -> Player:
        """A player for a session that has started. `seed` fixes its randomness."""
