"""Images. In a message, an image is the text `<image:DIGEST>`, so whatever compares or stores text does so for images.

The pixels wait in a temporary folder, as one PNG file for each distinct image, until the process ends.
"""

import base64
import hashlib
import io
import re
import threading
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from drillyard.core.errors import RunError, describe
from drillyard.core.textfile import user_path

MAX_PIXELS = 4096 * 4096
MOST_IN_A_MESSAGE = 32
MARK = re.compile(r"<image:([0-9a-f]{20})>")

_PARTS = ("image", "image_url", "input_image")
_ENCODED = ("data:image/", "iVBORw0KGgo", "/9j/")  # A data URL, and how PNG and JPEG begin in base64.
_writing = threading.Lock()


def is_image(value: Any) -> bool:
    """A PIL image, or a content part as transformers, OpenAI, Anthropic or MCP write it."""
    if isinstance(value, Mapping):
        return value.get("type") in _PARTS and bool(
            value.keys() & {"image", "image_url", "url", "path", "data", "source"}
        )
    return hasattr(value, "getpixel") and hasattr(value, "convert")


def is_encoded(value: Any) -> bool:
    return isinstance(value, str) and len(value) > 64 and value.startswith(_ENCODED)


def mark(value: Any, *, files: bool = False) -> str:
    """Keep an image, and return the text that stands for it. Only with `files` may it name one. No URL is fetched."""
    from PIL import Image, ImageOps

    try:
        image = _opened(value, files)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}")
        if image.mode.startswith("I;16"):
            image = image.convert("I").point(lambda value: value / 256)
        layered = ImageOps.exif_transpose(image).convert("RGBA")
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise RunError(f"an image cannot be read: {describe(error):.200}") from error
    flat = Image.alpha_composite(Image.new("RGBA", layered.size, "white"), layered).convert("RGB")
    digest = hashlib.sha256(b"%d %d " % flat.size + flat.tobytes()).hexdigest()[:20]
    with _writing:
        if not file_of(digest).exists():
            flat.save(partial := file_of("partial"), compress_level=3)
            partial.rename(file_of(digest))
    return f"<image:{digest}>"


def file_of(digest: str) -> Path:
    return Path(_store().name, f"{digest}.png")


def digests_in(text: str) -> list[str]:
    """Of the images that we hold. Any other mark is just text."""
    return [digest for digest in MARK.findall(text) if file_of(digest).exists()]


def pieces(text: str) -> Iterator[str | Path]:
    """The text between the images, and their files."""
    start = 0
    for found in MARK.finditer(text):
        if (file := file_of(found[1])).exists():
            yield from filter(None, [text[start : found.start()], file])
            start = found.end()
    yield from filter(None, [text[start:]])


def data_url(file: Path) -> str:
    return f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}"


@cache
def _store() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="drillyard-images-")


def _opened(value: Any, files: bool) -> Any:
    from PIL import Image

    while isinstance(value, Mapping):
        keys = ("image", "image_url", "source", "url", "data", "bytes", "path")
        value = next((value[key] for key in keys if value.get(key) is not None), None)
    if is_image(value):
        return value
    if is_encoded(value):
        value = base64.b64decode(value.rpartition(",")[2])
    if isinstance(value, bytes):
        source: Any = io.BytesIO(value)
    elif files and isinstance(value, str | Path) and "://" not in str(value):
        source = user_path(value)
    else:
        raise ValueError(f"give its data{' or its file' * files}, not {value!r:.60}")
    return Image.open(source, formats=("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"))
