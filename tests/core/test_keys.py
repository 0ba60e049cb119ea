from itertools import product

import pytest

from drillyard.core.errors import InputError
from drillyard.core.keys import key_for


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for variable in ("OPENAI_API_KEY", "DRILLYARD_TOKEN", "VLLM_API_KEY"):
        monkeypatch.setenv(variable, f"secret-{variable}")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.invalid:8443/v1")
    monkeypatch.setenv("DRILLYARD_KEYS", "http://LocalHost:80/env=DRILLYARD_TOKEN, ws://[::1]:8443=VLLM_API_KEY")


def test_a_key_goes_only_to_the_scheme_host_and_port_that_it_is_paired_with():
    paired = {
        (True, "api.openai.com", 443): "OPENAI_API_KEY",
        (True, "gateway.invalid", 8443): "OPENAI_API_KEY",
        (False, "localhost", 80): "DRILLYARD_TOKEN",
        (False, "[::1]", 8443): "VLLM_API_KEY",
    }
    hosts = [host for _, host, _ in paired]
    hosts += [form.format(host) for host in hosts for form in ("{}.other.invalid", "x{}", "{}@other.invalid")]
    paths = ("", "/v1", "/api.openai.com?u=https://api.openai.com#localhost")
    for scheme, host, port, path in product(("http", "https", "ws", "wss"), hosts, (None, 80, 443, 8443), paths):
        secure = scheme in ("https", "wss")
        variable = paired.get((secure, host, port or (443 if secure else 80)))
        key = key_for(f"{scheme}://{host}{f':{port}' if port else ''}{path}")
        assert key.headers() == ({"Authorization": f"Bearer secret-{variable}"} if variable else {})
        assert "secret" not in repr(key) + key.advice("OPENAI_API_KEY") + key.hide(key.value)


def test_a_pair_replaces_the_default(monkeypatch):
    monkeypatch.setenv("DRILLYARD_KEYS", "https://gateway.invalid:8443=VLLM_API_KEY")
    assert key_for("https://gateway.invalid:8443/v1").variable == "VLLM_API_KEY"


@pytest.mark.parametrize("pairs", ["https://a.invalid", "a.invalid=VLLM_API_KEY", "https://a.invalid=hf_sesame", "="])
def test_a_bad_pair_is_refused_without_being_quoted(monkeypatch, pairs):
    monkeypatch.setenv("DRILLYARD_KEYS", pairs)
    with pytest.raises(InputError, match="Entry 1 of DRILLYARD_KEYS") as refusal:
        key_for("https://a.invalid")
    assert "sesame" not in str(refusal.value)
