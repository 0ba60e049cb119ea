import asyncio
import time

import pytest

from drillyard.core import waiting
from drillyard.core.waiting import waiting_for


@pytest.fixture(autouse=True)
def _short(monkeypatch):
    monkeypatch.setattr(waiting, "QUIET_SECONDS", 0.3)


def test_a_long_wait_is_said_once_for_all_who_share_it_and_a_short_one_never(caplog):
    async def wait(what, seconds):
        with waiting_for(what):
            await asyncio.sleep(seconds)

    async def together():
        await asyncio.gather(wait("a moment", 0), *(wait("100% of a server", 0.5) for _ in range(8)))

    asyncio.run(together())
    assert caplog.messages == ["Waiting for 100% of a server."]


def test_it_needs_no_event_loop(caplog):
    deadline = time.monotonic() + 20
    with waiting_for("a file"):
        while not caplog.messages and time.monotonic() < deadline:
            time.sleep(0.01)
    assert caplog.messages == ["Waiting for a file."]
