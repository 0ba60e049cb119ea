"""A time limit on a request's headers, which uvicorn does not have. `Bodies` limits the rest of a request."""

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_SECONDS = 10.0


class TimedProtocol(H11Protocol):
    """For uvicorn's `http` option. It closes a connection that takes too long to bring a request to be answered."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time(waiting=True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # DONE: the answer has been sent, and the rest of its request's body is still coming.
        self._time(waiting=self.conn.our_state in (h11.IDLE, h11.DONE))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._time(waiting=False)

    def _time(self, *, waiting: bool) -> None:
        """A timer that is running is not restarted, or a byte now and then would hold the connection for ever."""
        if waiting and self._timer is None:
            self._timer = self.loop.call_later(HEADER_SECONDS, self.transport.close)
        elif not waiting and self._timer is not None:
            self._timer.cancel()
            self._timer = None
