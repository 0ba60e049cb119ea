"""Why a request failed, as OpenAI's clients expect to hear it."""

from pydantic import ValidationError

from drillyard.core.episode import Outcome, Stop
from drillyard.core.errors import InputError, describe
from drillyard.core.settings import explain
from drillyard.interop.openenv.wire import Refused

_STATUS = {"TIMEOUT": 408, "TOO_LARGE": 413, "CAPACITY_REACHED": 429}


class ApiError(Exception):
    def __init__(self, message: str, status: int = 400, code: str = "invalid_request_error") -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case ValidationError():
                return cls(explain(error))
            case Refused():
                return cls(str(error), _STATUS.get(error.code, 400))
            case Stop(outcome=Outcome.PROMPT_TOO_LONG):
                return cls(f"The context length is exceeded: {error}.", code="context_length_exceeded")
            case Stop() | InputError():
                return cls(str(error))
        return cls(describe(error), 500, "server_error")

    def body(self) -> dict[str, object]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}
