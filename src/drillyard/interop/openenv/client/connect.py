"""An OpenEnv server as an environment."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from drillyard.core.errors import InputError
from drillyard.envs.configured import EnvFactory
from drillyard.interop.openenv.address import Address
from drillyard.interop.openenv.client import generic, native


def connect(url: str, arguments: Mapping[str, Any]) -> EnvFactory:
    """Find out what is at `url`, or raise `InputError`. `arguments` are the `-e` values."""
    address = Address.parse(url)
    status, metadata = address.fetch("/metadata")
    if "drillyard" in metadata:
        return native.factory(address, metadata, arguments)
    try:
        return generic.factory(address, metadata, arguments)
    except InputError:
        if status == 200 or not _speaks_mcp(address):
            raise
    raise InputError(
        f'{url} is an MCP server. Name it in a recipe with env = "mcp" and env_args.url, '
        "beside its tasks as train_dataset, and reward_funcs or [[judges]]."
    )


def _speaks_mcp(address: Address) -> bool:
    with suppress(InputError):
        return "jsonrpc" in address.fetch("", {})[1]
    return False
