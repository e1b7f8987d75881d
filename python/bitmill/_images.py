"""Images as Python programs have them, made into what the library reads."""

import base64
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias


class Savable(Protocol):
    """Pillow's images, without importing Pillow."""

    def save(self, fp: Any, format: str | None = None, **params: Any) -> None: ...


Image: TypeAlias = str | os.PathLike[str] | bytes | Savable


def file_of(image: Image) -> bytes:
    if isinstance(image, str | os.PathLike):
        return Path(image).read_bytes()
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not hasattr(image, "getexif"):
        raise TypeError(f"an image is a path, a file's bytes or a PIL image, not {type(image).__name__}")
    pillow: Any = image
    if pillow.mode.startswith("I;16"):  # in either order of bytes, which RGBA would clip to white
        pillow = pillow.convert("I").convert("I;16")
    fits_png = pillow.mode in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
    file = io.BytesIO()
    (pillow if fits_png else pillow.convert("RGBA")).save(file, "PNG", compress_level=1, exif=pillow.getexif())
    return file.getvalue()


def part_of(image: Image) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": "data:;base64," + base64.b64encode(file_of(image)).decode()}}


def with_image_data(message: Mapping[str, Any]) -> dict[str, Any]:
    """Turns each part `{"type": "image", "image": ...}` into a data: URL.

    A string there is refused, so that a program which passes on its users' JSON opens no file for them.
    """

    def converted(part: Any) -> Any:
        if not isinstance(part, Mapping) or part.get("type") != "image" or "image" not in part:
            return part
        if isinstance(part["image"], str):
            raise TypeError("an image in a message is a pathlib.Path, a file's bytes or a PIL image, not a string")
        return part_of(part["image"])

    content = message.get("content")
    return {**message, "content": list(map(converted, content))} if isinstance(content, list | tuple) else dict(message)
