"""What a client may send to `drillyard serve`, and how it is refused."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from drillyard.core.episode import Reply, Split, ToolCall, Turn
from drillyard.core.errors import suggest

T = TypeVar("T")

PROTOCOL = 2
MAX_MESSAGE_BYTES = 2**20


class Refused(Exception):
    """`code` is one of OpenEnv's error codes."""

    def __init__(self, message: str, code: str = "VALIDATION_ERROR") -> None:
        super().__init__(message)
        self.code = code


class Reset(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    seed: int | None = Field(None, description="Picks the task. With task_id, it replaces that task's seed.")
    split: Split = "train"
    task_id: str | None = None
    question_text: str | None = Field(None, description="Picks the task that asks this.")
    max_turns: int | None = Field(None, ge=0, description="Replaces the environment's limit. 0 means none.")
    episode_id: str | None = Field(None, min_length=1, max_length=255)


class _Action(BaseModel):
    model_config = ConfigDict(extra="forbid")

    metadata: Any = None  # OpenEnv's typed clients send it with every action.


class ListTools(_Action):
    type: Literal["list_tools"]


class CallTool(_Action):
    type: Literal["call_tool"]
    tool_name: str
    arguments: Any = Field(default_factory=dict)


class Say(_Action):
    """A turn that calls no tool."""

    type: Literal["reply"]
    text: str


class Call(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = ""
    arguments: Any = Field(default_factory=dict, description="An object, or its JSON text.")
    error: str | None = Field(None, description="Why the client could not read the call.")

    def decoded(self) -> ToolCall:
        arguments = self.arguments
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):  # Then the environment refuses the call.
                arguments = json.loads(arguments)
        return ToolCall(name=self.name, arguments=arguments, error=self.error)


class WholeTurn(_Action):
    """A turn's text and any number of calls, in one step."""

    type: Literal["turn"]
    text: str = ""
    calls: list[Call] = []
    cut: bool = Field(False, description="Whether a token limit ended the turn.")

    @classmethod
    def of(cls, turn: Turn) -> "WholeTurn":
        """Arguments go as JSON text, which can carry whatever a model wrote: NaN, or a lone surrogate."""
        calls = [
            Call(
                name=sendable(call.name),
                arguments=json.dumps(call.arguments, default=str),
                error=call.error and sendable(call.error),
            )
            for call in turn.reply.calls
        ]
        return cls(type="turn", text=sendable(turn.reply.text), calls=calls, cut=turn.cut)

    def turn(self) -> Turn:
        return Turn(reply=Reply(text=self.text, calls=tuple(call.decoded() for call in self.calls)), cut=self.cut)


class Malformed(_Action):
    """A call that the client could not read. The environment may put a price on it."""

    type: Literal["malformed"]
    error: str


class End(_Action):
    """Score the episode as it stands."""

    type: Literal["end"]


class RandomMove(_Action):
    """Ask for the random player's next move, without making it. `rng`, a Mersenne Twister's state, starts a player."""

    type: Literal["random"]
    rng: list[Annotated[int, Field(ge=0, lt=2**32)]] | None = Field(None, min_length=625, max_length=625)
    heard: str = ""


Action = ListTools | CallTool | Say | WholeTurn | Malformed | End | RandomMove
ACTION: TypeAdapter[Action] = TypeAdapter(Annotated[Action, Field(discriminator="type")])
_RESET = TypeAdapter(Reset)


def sendable(text: str) -> str:
    """Without lone surrogates, which the server refuses."""
    return text.encode(errors="replace").decode()


def read_object(text: str | bytes) -> dict[str, Any]:
    try:
        text = text if isinstance(text, str) else text.decode("utf-8-sig")
        found = json.loads(text)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(found, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise Refused("The message holds a lone surrogate, which is not text.", "INVALID_JSON") from None
    except (ValueError, RecursionError) as error:
        raise Refused(f"The message is not JSON in UTF-8: {error}", "INVALID_JSON") from None
    if not isinstance(found, dict):
        raise Refused("The message must be a JSON object.")
    return found


def read_reset(data: dict[str, Any]) -> Reset:
    for key in data:
        if key not in Reset.model_fields:
            raise Refused(f"reset has no option {key!r:.60}. {suggest(key[:60], Reset.model_fields)}")
    return checked(_RESET, data)


def checked(kind: TypeAdapter[T], data: Any) -> T:
    try:
        return kind.validate_python(data)
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "union_tag_not_found":
            raise Refused('An action needs a type, such as {"type": "list_tools"}. See /schema.') from None
        raise Refused(f"{problem['loc'][-1] if problem['loc'] else 'type'}: {problem['msg']}"[:300]) from None
