"""The recipe's `[vllm]` table."""

from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from drillyard.core.settings import Settings

KEY_VARIABLE = "VLLM_API_KEY"

# Drillyard sets these from the model and the recipe. Another value would sample from something else, or hang.
_OURS = {
    "data_parallel_size",
    "distributed_executor_backend",
    "enable_lora",
    "enable_sleep_mode",
    "gpu_memory_utilization",
    "load_format",
    "logprobs_mode",
    "max_model_len",
    "model",
    "pipeline_parallel_size",
    "tensor_parallel_size",
}


def server_root(url: str) -> str:
    """`url` without `/v1`. It raises `ValueError`, for a validator."""
    parts = urlsplit(url)
    if parts.username or parts.password or parts.query:
        raise ValueError(f"it is stored with the run, so it may hold no password or query. Set {KEY_VARIABLE}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.fragment:
        raise ValueError("it must look like http://host:port")
    return url.rstrip("/").removesuffix("/v1")


class VllmSettings(Settings):
    mode: Literal["off", "colocate", "server"] = Field(
        "off", description="`colocate` runs vLLM in the training process. With a `url`, the default is `server`."
    )
    gpu_memory_utilization: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="Colocated: vLLM's share of the device's memory. Default: chosen from the model and the card.",
    )
    sleep: bool = Field(True, description="Colocated: give that memory back during each update.")
    engine_args: dict[str, Any] = Field({}, description="Colocated: more of vLLM's arguments, such as `enforce_eager`.")
    url: str | None = Field(None, description="The server, as `http://host:port`.")
    lag: Literal[0, 1] = Field(
        0, description="Server: 1 plays the next GRPO step during this one's update, so with weights one step old."
    )
    sync_dir: str | None = Field(
        None, description="Where weights are put for vLLM to read, by the same path. Default: the temporary folder."
    )

    @model_validator(mode="before")
    @classmethod
    def _url_means_server(cls, values: Any) -> Any:
        return {"mode": "server"} | values if isinstance(values, dict) and values.get("url") else values

    @field_validator("url")
    @classmethod
    def _root(cls, url: str | None) -> str | None:
        return None if url is None else server_root(url)

    @field_validator("engine_args")
    @classmethod
    def _not_ours(cls, args: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(args.keys() & _OURS):
            raise ValueError(f"{taken[0]} is set from the rest of the recipe. To split vLLM over devices, use a server")
        return args

    @model_validator(mode="after")
    def _has_url(self) -> "VllmSettings":
        if self.mode == "server" and self.url is None:
            raise ValueError('mode "server" needs a url')
        if self.lag and self.mode == "colocate":
            raise ValueError("lag needs a server: in the training process, vLLM and the update share one device")
        return self
