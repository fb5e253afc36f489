"""Decodes a picture as a person sees it: upright, on white, in 8-bit RGB.

Pillow is imported with this module, so only code that has a picture in hand imports it.
"""

import binascii
import io
import os
import threading
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from cism_core.api.errors import PictureError, check_cancel
from cism_core.api.params import MAX_PICTURE_BYTES, MAX_PICTURE_PIXELS, MAX_PICTURE_SIDE
from cism_core.host.fork import held_across_fork

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # some of Pillow's others run programs
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_LARGE_PIXELS = 16_000_000

# Large pictures take turns, since each needs up to ten bytes a pixel while it is decoded.
_large_lock = held_across_fork(threading.Lock(), "model")


class Picture:
    """A picture of which only the header has been read. It raises `PictureError`."""

    def __init__(self, source: object) -> None:
        """`source` is a `data:` URL, the bytes of a file, a path, or one of Pillow's images."""
        self._file = None if isinstance(source, Image.Image) else _file_bytes(source)
        self._given = source if isinstance(source, Image.Image) else None
        with _failures_explained():
            image = self._open()
            width, height = image.size
            if not 0 < width * height <= MAX_PICTURE_PIXELS or max(width, height) > MAX_PICTURE_SIDE:
                raise _too_large(f"it has {width:,} by {height:,} pixels")
        self._orientation = _orientation(image)
        self.size = (height, width) if self._orientation in _SIDEWAYS else (width, height)

    @contextmanager
    def decoded(self, cancel: threading.Event | None) -> Iterator[Image.Image]:
        """Its pixels, which the caller must let go of within the block. An animation gives its first."""
        is_large = self.size[0] * self.size[1] > _LARGE_PIXELS
        check_cancel(cancel)
        while is_large and not _large_lock.acquire(timeout=0.05):
            check_cancel(cancel)
        try:
            with _failures_explained():
                image = _as_rgb(self._open())
            if self._orientation in _TURNS:
                image = image.transpose(_TURNS[self._orientation])
            yield image
        finally:
            if is_large:
                _large_lock.release()

    def _open(self) -> Image.Image:
        return self._given or Image.open(io.BytesIO(self._file or b""), formats=_FORMATS)


def _file_bytes(source: object) -> bytes:
    if isinstance(source, os.PathLike):
        try:
            with Path(source).expanduser().open("rb") as file:
                data = file.read(MAX_PICTURE_BYTES + 1)
        except OSError as error:
            raise PictureError(f"its file cannot be read ({error.strerror})") from None
    elif isinstance(source, str):
        data = _data_of(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    else:
        raise PictureError("its part holds no picture")
    if len(data) > MAX_PICTURE_BYTES:
        raise PictureError(f"its file is over the limit of {MAX_PICTURE_BYTES >> 20} MiB")
    return data


def _data_of(url: str) -> bytes:
    """The bytes in a `data:` URL. Clients wrap its lines, drop its padding, or use the alphabet for URLs."""
    if url.lstrip()[:5].lower() != "data:":
        raise PictureError("it is an address that is not fetched, so send it in a base64 `data:` URL")
    try:
        return b64decode(unquote(url.partition(",")[2]) + "==", altchars=b"-_")
    except (binascii.Error, ValueError):
        raise PictureError("its base64 is not valid") from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # which Pillow turns by itself
        return 1
    with suppress(Exception):  # a viewer shows a picture whose EXIF is damaged
        # Not PNG's own method, which would decode it to look for EXIF after the pixels.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    return 1


def _as_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if image.mode.startswith("I"):  # greys of 16 bits, which Pillow would clip to 8
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    paper = Image.new("RGB", image.size, "white")
    paper.paste(image, mask=image)
    return paper


def _too_large(what: str) -> PictureError:
    limits = f"{MAX_PICTURE_PIXELS // 10**6} megapixels, and {MAX_PICTURE_SIDE:,} pixels a side"
    return PictureError(f"{what}, and the limits are {limits}")


@contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except (PictureError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_large("it has too many pixels") from None
    except UnidentifiedImageError:
        raise PictureError(
            "it is damaged, or is not a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF file"
        ) from None
    except Exception as error:  # noqa: BLE001 - Pillow's decoders raise errors of many kinds on a damaged file
        raise PictureError(f"it is damaged ({error!s:.200})") from None
