"""The environment's own players: oracle, novice and random."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from drillyard.core.episode import Message, Outcome, Reply, Stop, ToolCall, Turn, text_of
from drillyard.core.errors import InputError, describe
from drillyard.envs.base import Env, Script, defines
from drillyard.envs.session import Session

SCRIPTED = ("oracle", "novice", "random")


@dataclass(frozen=True)
class ScriptedPolicy:
    name: str

    def check(self, env: Env) -> None:
        if self.name == "random" or defines(env, self.name):
            return
        if not type(env).__module__.startswith("drillyard."):  # The user's own class.
            raise InputError(f"{type(env).__name__} has no {self.name} player. Give it a method `{self.name}`.")
        players = ", ".join(f"`{name}`" for name in SCRIPTED if name == "random" or defines(env, name))
        raise InputError(
            f"This environment has no {self.name} player. Use {players}, a model or an endpoint in its place. "
            "Only a class can define one, as a method that yields its moves, and it does not play through a URL."
        )

    def join(self, session: Session, seed: int) -> "ScriptedPlayer":
        env = session.env
        player = getattr(type(env) if defines(env, self.name) else Env, self.name)  # `env.random` may be a generator.
        return ScriptedPlayer(session, player(env) if self.name == "oracle" else player(env, Random(seed)))


class ScriptedPlayer:
    def __init__(self, session: Session, script: Script) -> None:
        self._session = session
        self._script = script
        self._started = False

    async def act(self, messages: Sequence[Message]) -> Turn:
        try:
            reply = await self._session.call("the scripted player", self._next, "\n".join(map(text_of, messages)))
        except Exception as error:  # The script is the environment's code.
            raise Stop(Outcome.ENV_ERROR, f"the scripted player failed: {describe(error)}") from error
        if reply is None:
            raise Stop(Outcome.OUT_OF_TURNS)
        return Turn(reply=reply)

    def _next(self, heard: str) -> Reply | None:
        try:
            move = self._script.send(heard) if self._started else next(self._script)
        except StopIteration:
            return None
        self._started = True
        if isinstance(move, str):
            return Reply(text=move)
        if isinstance(move, Reply):
            return move
        calls = [move] if isinstance(move[0], str) else move
        return Reply(calls=tuple(ToolCall(name=name, arguments=arguments) for name, arguments in calls))
