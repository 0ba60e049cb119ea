import pytest

from drillyard.core.errors import InputError
from drillyard.interop.openenv.address import Address, token


@pytest.mark.parametrize(
    ("url", "http", "socket", "local"),
    [
        ("http://localhost:8000/", "http://localhost:8000", "ws://localhost:8000/ws", True),
        ("ws://[::1]:8000/ws", "http://[::1]:8000", "ws://[::1]:8000/ws", True),
        ("HTTPS://env.invalid/a/", "https://env.invalid/a", "wss://env.invalid/a/ws", False),
    ],
)
def test_the_ways_to_write_a_servers_address(url, http, socket, local):
    assert Address.parse(url) == Address(http=http, socket=socket, local=local)


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("http://", "HOST"),
        ("http://env.invalid:port", "not a URL"),
        ("http://me:sesame@env.invalid", "DRILLYARD_TOKEN"),
        ("https://huggingface.co/spaces/owner/name", "hf.space"),
    ],
)
def test_a_bad_address_is_explained_without_its_password(url, said):
    with pytest.raises(InputError, match=said) as refusal:
        Address.parse(url)
    assert "sesame" not in str(refusal.value)


def test_a_token_must_fit_in_a_header(monkeypatch):
    monkeypatch.setenv("DRILLYARD_TOKEN", "a\nb")
    with pytest.raises(InputError, match="one line"):
        token()
