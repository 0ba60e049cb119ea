"""An OpenEnv server as an environment."""

from collections.abc import Mapping
from typing import Any

from drillyard.envs.session import EnvFactory
from drillyard.remote import foreign, served
from drillyard.remote.address import Address


def connect(url: str, arguments: Mapping[str, Any]) -> EnvFactory:
    """Find out what is at `url`, or raise `InputError`. `arguments` are the `-e` values."""
    address = Address.parse(url)
    _, metadata = address.fetch("/metadata")
    if "drillyard" in metadata:
        return served.factory(address, metadata, arguments)
    return foreign.factory(address, arguments)
