"""One episode in the terminal, shown as it happens."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from drillyard.cli.play.typed import signature
from drillyard.core.episode import Episode, Message, Outcome, ToolCall, Turn, text_of
from drillyard.envs.session import Session
from drillyard.report.terminal import Terminal
from drillyard.rollout.policy import Player, Policy

_ENDINGS = {
    Outcome.OUT_OF_TURNS: "The episode was not finished.",
    Outcome.OUT_OF_TOKENS: "The model ran out of tokens.",
}


class Transcript:
    """A policy that plays as another does, and shows each message. With `echo` off, replies are not shown."""

    def __init__(self, policy: Policy, terminal: Terminal, *, echo: bool, instruct: bool) -> None:
        self._policy = policy
        self._terminal = terminal
        self._echo = echo
        self._instruct = instruct
        self._heard = 0

    def join(self, session: Session, seed: int) -> Player:
        return _Shown(transcript=self, session=session, player=self._policy.join(session, seed))

    def hear(self, session: Session, messages: Sequence[Message]) -> None:
        if not self._heard:
            self._introduce(session)
        self._heard += 1
        self._show(messages)

    def say(self, turn: Turn) -> None:
        if not self._echo:
            return
        reply = turn.reply
        if reply.reasoning:
            self._terminal.note(reply.reasoning, style="dim italic")
        if any(call.error for call in reply.calls) and turn.raw:
            lines = [turn.raw]
        else:
            lines = [line for line in (reply.text, *map(_spelled, reply.calls)) if line]
        for line in lines or [""]:
            self._terminal.note(f"> {line}", style="cyan")

    def end(self, episode: Episode) -> None:
        """Show the results that no player was asked to answer, then the verdict if there is one."""
        if len(episode.turns) == self._heard > 0:
            self._show(episode.turns[-1].results)
        if (score := episode.score) is None:
            return
        self._terminal.note("")
        if episode.outcome in _ENDINGS:
            self._terminal.note(_ENDINGS[episode.outcome])
        parts = ", ".join(f"{name} {value:.3f}" for name, value in score.parts.items())
        self._terminal.note(f"reward: {score.reward:.3f}" + (f" ({parts})" if parts else ""), style="bold")
        said, style = ("yes", "green") if score.solved else ("no", "red") if score.judged else ("not reported", "")
        self._terminal.note(f"solved: {said}", style=style)

    def _introduce(self, session: Session) -> None:
        note = self._terminal.note
        if session.tools:
            note("Tools:", style="bold")
        for tool in session.tools.values():
            note(f"  {signature(tool)}  {' '.join(tool.description.split())}".rstrip())
        if self._instruct:
            ways = ['tool(arg="x")', "tool x y"] if session.tools else []
            if session.takes_replies:
                ways.append("a reply")
            elif [len(tool.parameters.get("properties", ())) for tool in session.tools.values()] == [1]:
                ways.append("just the value")
            note(f"Type {' or '.join(ways)}. Put several lines between lines of ```. Ctrl-D stops.", style="dim")
        note("")

    def _show(self, messages: Sequence[Message]) -> None:
        for message in messages:
            if message["role"] == "assistant":  # An earlier turn, which came with the task.
                functions = (call.get("function", call) for call in message.get("tool_calls") or ())
                calls = (ToolCall(name=each["name"], arguments=each.get("arguments", {})) for each in functions)
                for line in filter(None, (text_of(message), *map(_spelled, calls))):
                    self._terminal.note(f"> {line}", style="dim cyan")
            else:
                self._terminal.note(text_of(message), style="dim" if message["role"] == "system" else "")


@dataclass(frozen=True, kw_only=True)
class _Shown:
    transcript: Transcript
    session: Session
    player: Player

    async def act(self, messages: Sequence[Message]) -> Turn:
        self.transcript.hear(self.session, messages)
        turn = await self.player.act(messages)
        self.transcript.say(turn)
        return turn


def _spelled(call: ToolCall) -> str:
    """Text of several lines is shown on several lines, so that code can be read."""
    if not isinstance(call.arguments, Mapping):
        return f"{call.name}({call.arguments})"

    def value(item: object) -> str:
        if isinstance(item, str) and "\n" in item:
            return f'"""{item}"""'
        return json.dumps(item, ensure_ascii=False, default=str)

    return f"{call.name}({', '.join(f'{name}={value(item)}' for name, item in call.arguments.items())})"
