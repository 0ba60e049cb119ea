"""A request to the model. Each of its keys is obeyed, or else refused by name."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from drillyard.core.episode import Message, ToolSchema
from drillyard.envs.requests import TurnOptions
from drillyard.interop.openai.messages import read_messages, read_tools

MOST_CHOICES = 16
LONGEST_SCHEMA = 100_000


class Keys(BaseModel):
    """A JSON object that takes its fields, any key that is null, and the keys of `neutral` with the values there."""

    model_config = ConfigDict(allow_inf_nan=False, strict=True)

    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Features that we lack, each with the values that do not ask for it, or that libraries send unasked."""

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key, value in given.items():
            if not (key in cls.model_fields or value is None or value in cls.neutral.get(key, ())):
                but = f", except as {json.dumps(cls.neutral[key][0])}" if key in cls.neutral else ""
                raise ValueError(f"{key:.60} is not supported{but}. Leave it out.")
        return {key: value for key, value in given.items() if key in cls.model_fields and value is not None}


class CommonKeys(Keys):
    """Those that chat completions and the Responses API share."""

    model: str = ""
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    parallel_tool_calls: bool = True
    stream: bool = False
    # The caller's own labels, which have no bearing on an answer.
    metadata: dict[str, str] = {}
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""

    @field_validator("temperature")
    @classmethod
    def _usable(cls, temperature: float) -> float:
        return 0.0 if temperature < 1e-3 else temperature  # Logits would overflow.


class StreamOptions(Keys):
    neutral = {"include_obfuscation": (False,)}

    include_usage: bool = False


class ChatRequest(CommonKeys):
    """A chat completion's request. One to the Responses API is translated into this too."""

    neutral = {
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "logit_bias": ({},),
        "top_logprobs": (0,),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "reasoning_effort": ("none",),
        "verbosity": ("medium", "low"),
    }

    messages: Annotated[list[Message], Field(min_length=1), AfterValidator(read_messages)]
    tools: Annotated[list[ToolSchema], Field(max_length=128), AfterValidator(read_tools)] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    # The older form of those two. Its answer has one call at most.
    functions: list[dict[str, Any]] = Field([], max_length=128)
    function_call: Literal["auto", "none"] | dict[str, Any] | None = None
    response_format: dict[str, Any] = {"type": "text"}
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v), Field(max_length=16)] = []
    seed: int | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    logprobs: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.functions or self.function_call:
            if self.tools or "tool_choice" in self.model_fields_set:
                raise ValueError("give tools and tool_choice, or else functions and function_call")
            self.tools = read_tools([{"function": function} for function in self.functions])
            named = self.function_call
            self.tool_choice = {"function": named} if isinstance(named, dict) else named or "auto"
        self.options()
        return self

    def offered(self) -> list[ToolSchema]:
        """The tools that the model is shown."""
        match self.tool_choice:
            case "none":
                return []
            case {"type": "allowed_tools", "allowed_tools": {"tools": list(allowed)}}:
                names = [self._named(each) for each in allowed]
                return [tool for tool in self.tools if tool["function"]["name"] in names]
        return self.tools

    def options(self) -> TurnOptions:
        one_named = isinstance(self.tool_choice, dict) and "function" in self.tool_choice
        return TurnOptions(
            required=self._required(),
            strict=any(tool["function"].get("strict") for tool in self.offered()),
            several_calls=self.parallel_tool_calls and not (one_named or self.functions),
            json_schema=self._json_schema(),
            max_tokens=min(filter(None, [self.max_completion_tokens, self.max_tokens]), default=None),
            stop=tuple(filter(None, self.stop)),
            top_p=self.top_p,
            seed=self.seed,
            logprobs=self.logprobs,
        )

    def _required(self) -> list[str]:
        names = [tool["function"]["name"] for tool in self.offered()]
        match self.tool_choice:
            case "auto" | "none" | {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": list()}}:
                return []
            case "required" | {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": list()}}:
                if not names:
                    raise ValueError("tool_choice demands a call, and there are no tools")
                return names
        return [self._named(self.tool_choice)]

    def _named(self, choice: Any) -> str:
        match choice:
            case {"function": {"name": str(name)}} if any(tool["function"]["name"] == name for tool in self.tools):
                return name
        raise ValueError(f"{'function_call' if self.function_call else 'tool_choice'} must name one of the tools")

    def _json_schema(self) -> dict[str, Any] | None:
        match self.response_format:
            case {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"type": "object"}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                if len(json.dumps(schema)) > LONGEST_SCHEMA:
                    raise ValueError(f"response_format: a schema may have at most {LONGEST_SCHEMA:,} characters")
                return schema
        raise ValueError("response_format: its type must be text, json_object, or json_schema with a schema")
