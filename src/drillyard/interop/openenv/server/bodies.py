"""Reading requests' bodies, within limits of size, time and number."""

import asyncio
from typing import Any

from starlette.requests import Request

from drillyard.interop.openenv.wire import MAX_MESSAGE_BYTES, Refused, read_object

ARRIVAL_SECONDS = 10.0
MOST_ARRIVING = 64


class Bodies:
    """Of those that come in pieces, only `most` may be on their way at once."""

    def __init__(self, most: int = MOST_ARRIVING, largest: int = MAX_MESSAGE_BYTES) -> None:
        self._most, self._largest = min(most, MOST_ARRIVING), largest
        self._arriving: set[int] = set()

    async def read(self, request: Request) -> dict[str, Any]:
        body = bytearray()
        try:
            async with asyncio.timeout(ARRIVAL_SECONDS):
                while True:
                    message = await request.receive()
                    body += message.get("body", b"")
                    if len(body) > self._largest:
                        raise Refused(f"A message is at most {self._largest:,} bytes.", "TOO_LARGE")
                    if not message.get("more_body"):
                        return read_object(bytes(body)) if body else {}
                    self._arriving.add(id(request))
                    if len(self._arriving) > self._most:
                        raise Refused(f"{self._most} requests are still arriving. Try again soon.", "CAPACITY_REACHED")
        except TimeoutError:
            raise Refused(f"A message must arrive within {ARRIVAL_SECONDS:g} s.", "TIMEOUT") from None
        finally:
            self._arriving.discard(id(request))
