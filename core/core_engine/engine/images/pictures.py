"""Reads an image as a person sees it. Nothing is fetched, and no path is opened."""

import base64
import hashlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from core_engine.chat.images import LowDetail
from core_engine.contracts.errors import RequestError
from core_engine.loaders.files import first_line

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
"""Pillow knows many more, and starts other programs for some."""
_LOW_DETAIL = (512, 512)
_DATA_URL = re.compile(r"\s*data:[^,]{0,256};base64,", re.IGNORECASE)


class Picture:
    """Its size is known from the header alone. A file is kept as it came, since its pixels take far more room."""

    def __init__(self, given: Any) -> None:
        self._is_low = isinstance(given, LowDetail)
        given = given.image if self._is_low else given
        if isinstance(given, str):
            given = _from_url(given)
        with _refusing():
            if isinstance(given, np.ndarray):
                given = _from_array(given)
            if not isinstance(given, bytes | bytearray | Image.Image):
                raise RequestError(
                    f"it is a {type(given).__name__}; give a Pillow image, a file's bytes, a data: URL or a NumPy array"
                )
            self._source = given if isinstance(given, Image.Image) else bytes(given)
            self.width, self.height = self._opened().size
        if not self.width or not self.height:
            raise RequestError("it has no pixels")

    @cached_property
    def digest(self) -> bytes:
        """From here on the caller may change or close its own image."""
        if isinstance(self._source, bytes):
            return hashlib.sha256(b"file%d" % self._is_low + self._source).digest()
        self._source = self.pixels()
        return hashlib.sha256(f"pixels{self._source.size}".encode() + self._source.tobytes()).digest()

    def pixels(self) -> Image.Image:
        """Upright, in RGB, with white behind what is transparent."""
        with _refusing():
            image = self._opened()
            if isinstance(self._source, bytes) and image.format != "MPO" and getattr(image, "is_animated", False):
                raise RequestError("it is animated; send the frames that matter as separate images")
            if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp is None:
                raise RequestError("its file was closed before it was read; call its load() inside the with block")
            image.load()
            result = _in_rgb(ImageOps.exif_transpose(image))
            result.info = {}
            if self._is_low:
                result.thumbnail(_LOW_DETAIL)
            return result

    def _opened(self) -> Image.Image:
        source = self._source
        return Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source


def _from_url(url: str) -> bytes:
    if not (header := _DATA_URL.match(url)):
        raise RequestError(
            f"{url[:60]!r} is not a data: URL in base64. No URL is fetched and no path is opened; "
            "send the file as data:image/jpeg;base64,…, or in Python give Image.open(path)"
        )
    digits = "".join(unquote(url[header.end() :]).split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise RequestError("what follows the comma of its data: URL is not base64") from None


def _from_array(array: Any) -> Image.Image:
    if array.dtype != np.uint8 or array.shape[2:] not in ((), (3,), (4,)) or array.ndim < 2:
        raise RequestError(f"it is an array of {array.dtype} {list(array.shape)}; give uint8 [height, width, 3]")
    return Image.fromarray(array)


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):  # inks mean little without it
        inks, screen = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError(f"it is none of {', '.join(FORMATS)}; convert it, as for HEIC, SVG or PDF") from None
    except Image.DecompressionBombError:
        raise RequestError("it has too many pixels to decode; scale it down") from None
    except Exception as error:  # each decoder fails in its own way
        raise RequestError(f"it is damaged or cut short ({first_line(error)}); send the whole file") from error
