"""Reading the image file that a cell holds or names."""

import base64
import binascii
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from abreast.data.cells import is_pillow
from abreast.errors import UsageError

# How the base64 of PNG, JPEG, GIF and WebP begins. Some tables hold images this way.
_BARE_BASE64 = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")


def read_image(cell: Any, folder: Path) -> bytes:
    """The bytes of an image file, from a path, a data URL, bytes or a Pillow image."""
    if isinstance(cell, Mapping):
        keys = ("bytes", "path", "url", "image_url", "image")
        return read_image(next((cell[key] for key in keys if cell.get(key)), None), folder)
    if isinstance(cell, bytes | bytearray):
        return bytes(cell)
    if is_pillow(cell):
        return _encode_pillow(cell)
    if not isinstance(cell, str | Path):
        raise UsageError(f"an image must be a path, a data URL or bytes, not {str(cell)[:60]!r}")
    text = str(cell).strip()
    if text.startswith(("data:", *_BARE_BASE64)):
        try:
            return base64.b64decode(unquote(text.rpartition(",")[2]) + "==")
        except (binascii.Error, ValueError) as error:
            raise UsageError(f"an image's base64 is damaged: {error}") from None
    if re.match(r"https?://", text):
        raise UsageError(f"images are not downloaded; save {text[:100]!r} and give its path")
    return _read_file(unquote(text[7:]) if text.startswith("file://") else text, folder)


def _read_file(name: str, folder: Path) -> bytes:
    path = folder / Path(name).expanduser()
    try:
        if "\\" in name and not path.exists():  # written on Windows
            path = folder / name.replace("\\", "/")
        if path.is_char_device() or path.is_block_device() or path.is_fifo():  # it may never end
            raise ValueError("it is not a file")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UsageError(f"cannot read the image {str(path)[:200]!r}: {cause}") from None


def _encode_pillow(image: Any) -> bytes:
    file = io.BytesIO()
    fits_png = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    image.save(file, "PNG" if fits_png else "TIFF", exif=image.getexif())
    return file.getvalue()
