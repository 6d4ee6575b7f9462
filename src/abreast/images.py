"""Image files as a person sees them: upright, 8-bit sRGB, with transparency over white."""

import asyncio
import io
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar, cast

from PIL import ExifTags, Image, ImageCms, ImageOps, JpegImagePlugin, UnidentifiedImageError

from abreast.errors import RequestError, cause_of

T = TypeVar("T")

# Pillow reads more formats, but some of those decoders run external programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000", "ICO")
_HIGH_DEPTH_MODES = ("I", "I;16", "I;16L", "I;16B", "I;16N", "F")
_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap the width and the height
_LOSSLESS_PIXELS = 2**21  # a larger JPEG stays a JPEG, since a PNG would be ten times its size
_THREADS = min(32, os.cpu_count() or 1)  # more would only hold more decoded photos in memory


class OutOfMemory(RequestError):
    """An image did not fit in memory. Unlike other failures, that may not happen a second time."""


def image_size(data: bytes) -> tuple[int, int]:
    """The width and height that `open_image` would give, from the file's header."""
    image, orientation = _header(data)
    return (image.height, image.width) if orientation in _SIDEWAYS else image.size


def open_image(data: bytes) -> Image.Image:
    """Decode an image file to RGB, or raise RequestError. An animation gives its first frame."""
    return _to_upright_rgb(_decode(data))


def normalize_image(data: bytes) -> bytes:
    """A PNG or JPEG file that every engine reads as `open_image` reads `data`.

    A file that needs no change is returned as it is, so normalizing twice does nothing more. The
    pixels are kept exactly, except that a JPEG of over 2 megapixels is encoded again at its own
    quality.
    """
    with nullcontext() if _header(data)[1] == 1 else _rotations(os.getpid()):
        image = _decode(data)
        if is_normalized(image):
            return data
        file, options = io.BytesIO(), _save_options(image)
        _to_upright_rgb(image).save(file, **options)
    return file.getvalue()


async def in_image_thread(convert: Callable[..., T], *arguments: Any) -> T:
    """Run a function that normalizes images, on one of the few threads that do so."""
    return await asyncio.wrap_future(_threads(os.getpid()).submit(convert, *arguments))


@cache  # by process, because a fork does not inherit threads
def _threads(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, "abreast-images")


@cache
def _rotations(pid: int) -> threading.Semaphore:
    """Rotating a photo holds its pixels twice, so only half as many are rotated at once."""
    return threading.Semaphore(max(1, _THREADS // 2))


def _header(data: bytes) -> tuple[Image.Image, int]:
    """The image with no pixels decoded, and its EXIF orientation."""
    with _decoding(data):
        image = _open(data)
        # A PNG may keep its EXIF data after the pixels, and Pillow would decode them to find it.
        return image, _orientation(image) if "exif" in image.info else 1


def _open(data: bytes) -> Image.Image:
    Image.init()
    return Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])


def _decode(data: bytes) -> Image.Image:
    with _decoding(data):
        image = _open(data)
        image.load()
        image.getexif()
    return image


@contextmanager
def _decoding(data: bytes) -> Iterator[None]:
    """Turn a decoder's errors into RequestError."""
    try:
        yield
    except UnidentifiedImageError:
        raise RequestError(
            f"cannot read an image: its {len(data)} bytes are not PNG, JPEG, WebP, GIF, BMP, "
            "TIFF or another usual format"
        ) from None
    except Exception as error:  # decoders raise anything from SyntaxError to struct.error
        kind = OutOfMemory if isinstance(error, MemoryError) else RequestError
        raise kind(f"cannot read an image: {cause_of(error)}") from None


def _orientation(image: Image.Image) -> int:
    return cast(int, image.getexif().get(ExifTags.Base.Orientation, 1))


def _save_options(image: Image.Image) -> dict[str, Any]:
    is_photo = isinstance(image, JpegImagePlugin.JpegImageFile) and image.mode != "CMYK"
    if not is_photo or image.width * image.height <= _LOSSLESS_PIXELS:
        return {"format": "PNG", "compress_level": 1}
    # With the file's own quantization tables, turned like its blocks, almost nothing is lost.
    tables = list(cast(JpegImagePlugin.JpegImageFile, image).quantization.values())
    if _orientation(image) in _SIDEWAYS:
        tables = [[table[at % 8 * 8 + at // 8] for at in range(64)] for table in tables]
    subsampling = "4:2:0" if JpegImagePlugin.get_sampling(image) == 2 else "4:4:4"
    return {"format": "JPEG", "qtables": tables, "subsampling": subsampling}


def is_normalized(image: Image.Image, unread: bytes = b"") -> bool:
    """Whether every decoder gives the same pixels, whatever metadata it ignores.

    It decodes no pixels. If the image is not loaded, pass at least its file's end as `unread`,
    because a PNG may keep its EXIF data after the pixels.
    """
    if image.format == "PNG" and (b"eXIf" in unread or b"Raw profile type" in unread):
        return False
    return (
        image.format in ("PNG", "JPEG")
        and image.mode == "RGB"
        and not image.has_transparency_data
        and not image.info.get("icc_profile")
        and not getattr(image, "is_animated", False)
        and Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) == 1  # PNG's would load
    )


def _to_upright_rgb(decoded: Image.Image) -> Image.Image:
    """A new image with no metadata, so that no later reader rotates or converts it again.

    It closes `decoded`, whose pixels are then freed before any more are made.
    """
    profile = decoded.info.get("icc_profile")
    decoded.info.pop("exif", None)  # already parsed; Pillow can fail on writing odd tags back
    image = ImageOps.exif_transpose(decoded)  # a copy, if it is upright
    decoded.close()
    if image.mode in _HIGH_DEPTH_MODES:
        image = _to_eight_bits(image)
    if not image.has_transparency_data:
        image = _to_srgb(image, profile)
        image.info = {}
        return image
    image = image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA")
    opaque, canvas = image.convert(image.mode[:-1]), Image.new("RGB", image.size, "white")
    canvas.paste(_to_srgb(opaque, profile), mask=image.getchannel("A"))
    return canvas


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit and 32-bit grey to 8 bits. Pillow's own conversion would clip it to white."""
    import numpy as np

    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if image.mode.startswith("I;16"):
        white = 65535.0
    else:  # 32-bit files do not state their range, so take the smallest usual one that fits
        peak = float(values.max())
        white = next((top for top in (1.0, 255.0, 65535.0) if peak <= top), peak)
    grey = np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        source = image if image.mode in ("RGB", "L", "CMYK", "LAB") else image.convert("RGB")
        try:
            converted = ImageCms.profileToProfile(
                source, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            return cast(Image.Image, converted)
        except ImageCms.PyCMSError:
            pass  # viewers ignore a broken profile too
    return image if image.mode == "RGB" else image.convert("RGB")
