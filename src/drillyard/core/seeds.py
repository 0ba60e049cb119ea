"""Every random choice derives from the run's seed and a name for the choice, so no generator state is carried."""

from hashlib import blake2b


def derive(*parts: int | str) -> int:
    """A 63-bit seed that is the same in every process and on every machine."""
    digest = blake2b(ascii(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
