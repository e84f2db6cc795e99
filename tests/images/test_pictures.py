"""Files are read as a person sees them, and the others are refused by name."""

import base64
import io
import random
import struct
import zlib

import numpy as np
import pytest
from core_engine import RequestError
from core_engine.engine.images.pictures import Picture
from PIL import Image

from tests.images.families import data_url, noise, saved

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
STORED_AS = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}
"""By EXIF orientation, how a camera stores an upright scene."""


def scene():
    image = Image.new("RGB", (64, 32), WHITE)
    image.paste(RED, (0, 0, 16, 16))
    image.paste(BLUE, (48, 0, 64, 16))
    return image


def assert_looks_like(given, expected):
    for form in (given, data_url(given), Image.open(io.BytesIO(given))):
        picture = Picture(form)
        assert picture.digest  # it keeps the pixels, which must not be turned a second time
        seen = picture.pixels()
        assert (seen.mode, seen.size) == ("RGB", expected.size)
        assert np.abs(np.asarray(seen, int) - np.asarray(expected)).mean() < 3


@pytest.mark.parametrize("orientation", STORED_AS)
def test_a_photo_is_turned_upright(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(STORED_AS[orientation](np.asarray(scene())))
    assert_looks_like(saved(stored, "JPEG", exif=exif, quality=95, subsampling=0), scene())


def test_a_cmyk_photo_keeps_its_colours():
    assert_looks_like(saved(scene().convert("CMYK"), "JPEG", quality=95), scene())


def test_a_cmyk_photos_own_profile_says_what_its_inks_look_like():
    ramp = bytes(range(256))
    corners = bytes([255, 128, 128]) + bytes([128, 128, 128]) * 14 + bytes([0, 128, 128])  # Lab: white, greys, black
    table = (
        b"mft1"
        + struct.pack(">4x4B9i", 4, 3, 2, 0, *np.eye(3, dtype=int).ravel() << 16)
        + ramp * 4
        + corners
        + ramp * 3
    )
    header = struct.pack(">I4xI4s4s4s12x4s88x", 144 + len(table), 0x02100000, b"prtr", b"CMYK", b"Lab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert_looks_like(saved(cyan, "JPEG", icc_profile=profile), Image.new("RGB", (8, 8), (119, 119, 119)))


def test_a_photo_with_a_second_picture_inside_is_its_first():
    file = saved(scene(), "MPO", save_all=True, append_images=[noise(64, 32)], quality=95, subsampling=0)
    assert_looks_like(file, scene())


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("RGBA", "WEBP"), ("LA", "PNG"), ("P", "GIF")])
def test_black_on_a_transparent_ground_is_black_on_white(mode, format):
    ink, expected = Image.new("RGBA", (32, 32), (0, 0, 0, 0)), Image.new("RGB", (32, 32), WHITE)
    ink.paste((0, 0, 0, 255), (0, 0, 16, 32))
    expected.paste((0, 0, 0), (0, 0, 16, 32))
    assert_looks_like(saved(ink if mode == "P" else ink.convert(mode), format, lossless=True), expected)


def test_sixteen_bit_grey_is_not_clipped_to_white():
    grey = Image.fromarray(np.full((8, 8), 0x8000, np.uint16))
    assert_looks_like(saved(grey), Image.new("RGB", (8, 8), (128, 128, 128)))


def test_the_callers_image_may_change_afterwards():
    image = scene()
    picture = Picture(image)
    assert picture.digest == Picture(np.asarray(scene())).digest
    image.paste(BLUE, (0, 0, 64, 32))
    assert picture.pixels().tobytes() == scene().tobytes()
    assert Picture(image).digest != picture.digest


def test_base64_is_read_as_clients_write_it():
    file = saved(noise(20, 20))
    usual = base64.b64encode(file).decode()
    forms = [base64.encodebytes(file).decode(), base64.urlsafe_b64encode(file).decode().rstrip("=")]
    for text in [*forms, usual.replace("+", "%2B")]:
        assert Picture(f"data:application/octet-stream;base64,{text}").digest == Picture(file).digest


def png_that_claims(width, height):
    file = bytearray(saved(noise(2, 2)))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("photo.jpg", "no path is opened"),
        ("data:image/png;base64,@@@@", "not base64"),
        ("data:image/png;base64,é", "not base64"),
        ("data:image/png;base64,", "none of JPEG"),
        (b"<svg/>", "none of JPEG"),
        (saved(scene(), "EPS"), "none of JPEG"),
        (saved(noise(64, 64), "JPEG")[:1500], "cut short"),
        (saved(scene(), "GIF", save_all=True, append_images=[noise(64, 32)]), "animated"),
        (png_that_claims(100_000, 100_000), "too many pixels"),
        (np.zeros((4, 4, 3)), "uint8"),
        (Image.new("RGB", (0, 4)), "no pixels"),
        (7, "give a Pillow image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_picture_is_refused(given, cause):
    with pytest.raises(RequestError, match=cause):
        Picture(given).pixels()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_damaged_file_is_read_or_refused(format):
    choose, file, outcomes = random.Random(0), saved(noise(24, 24), format), set()
    for _ in range(100):
        damaged = bytearray(file[: choose.choice([len(file), choose.randrange(1, len(file))])])
        damaged[choose.randrange(len(damaged))] = choose.randrange(256)
        try:
            picture = Picture(damaged)
            outcomes.add(picture.pixels().mode if picture.width * picture.height < 10**6 else "refused")
        except RequestError:
            outcomes.add("refused")
    assert outcomes - {"RGB"} == {"refused"}
