"""An OpenEnv server as an environment."""

from collections.abc import Mapping
from typing import Any

from drillyard.envs.configured import EnvFactory
from drillyard.interop.openenv.address import Address
from drillyard.interop.openenv.client import generic, native


def connect(url: str, arguments: Mapping[str, Any]) -> EnvFactory:
    """Find out what is at `url`, or raise `InputError`. `arguments` are the `-e` values."""
    address = Address.parse(url)
    _, metadata = address.fetch("/metadata")
    if "drillyard" in metadata:
        return native.factory(address, metadata, arguments)
    return generic.factory(address, metadata, arguments)
