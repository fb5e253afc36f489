"""Files as people have them read as a person sees them, and bad ones are refused by name."""

import io
import struct
import zlib
from base64 import urlsafe_b64encode

import numpy as np
import pytest
from PIL import Image

from cism_core import PictureError, SamplingParams
from cism_core.media.pictures import Picture
from tests.tiny.seeing import asking, data_url, file_of, picture

UPRIGHT = np.zeros((32, 48, 3), np.uint8)
UPRIGHT[:16, :16], UPRIGHT[16:, 16:], UPRIGHT[:16, 32:] = (255, 0, 0), (0, 0, 255), 255
# What a camera stores under each orientation, from the table in the EXIF standard.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.transpose(1, 0, 2),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(UPRIGHT, -1),
}


def seen(source):
    opened = Picture(source)
    with opened.decoded(None) as image:
        assert image.size == opened.size and image.mode == "RGB"
        return np.asarray(image).astype(int)


def png_header(width, height):
    """A PNG that states a size, and holds almost nothing."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(b"\0")]
    framed = (struct.pack(">I", len(it) - 4) + it + struct.pack(">I", zlib.crc32(it)) for it in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_turned_photo_is_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = file_of(Image.fromarray(np.ascontiguousarray(STORED[orientation])), kind, exif=exif)
    assert np.abs(seen(data) - UPRIGHT).mean() < 8


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGBA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "GIF"), ("LA", "PNG")]
)
def test_what_is_transparent_is_white(mode, kind):
    ink = Image.new("RGBA", (8, 8), (0, 0, 0, 0))
    ink.paste((0, 0, 0, 255), (0, 0, 4, 8))
    pixels = seen(file_of(ink.convert(mode), kind))
    assert pixels[:, :4].max() < 5 and pixels[:, 4:].min() > 250


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("P", "GIF"), ("P", "BMP"), ("RGB", "AVIF")])
def test_other_colour_spaces_keep_their_colours(mode, kind):
    assert np.abs(seen(file_of(Image.fromarray(UPRIGHT).convert(mode), kind)) - UPRIGHT).mean() < 8


def test_greys_of_one_eight_and_sixteen_bits():
    levels = np.array([[0, 100, 255]], np.uint8)
    for image in (Image.fromarray(levels), Image.fromarray(levels.astype(np.uint16) * 257)):
        assert seen(file_of(image)).tolist() == [[[0] * 3, [100] * 3, [255] * 3]]
    assert seen(file_of(Image.fromarray(levels > 100), "TIFF", compression="group4"))[0, :, 0].tolist() == [
        0,
        0,
        255,
    ]


def test_an_animation_is_its_first_frame():
    first, second = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    assert seen(file_of(first, "GIF", save_all=True, append_images=[second]))[0, 0].tolist() == [255, 0, 0]


def test_every_way_to_give_a_picture_gives_the_same_spans(load, tmp_path):
    engine, image = load("idefics3"), picture(31, 20)
    data, url = file_of(image), data_url(image)
    (tmp_path / "a.png").write_bytes(data)
    wrapped = "\r\n".join(url[at : at + 76] for at in range(0, len(url), 76))
    sloppy = "DATA:image/jpeg;base64," + urlsafe_b64encode(data).decode().rstrip("=")
    sources = [image, data, tmp_path / "a.png", str(tmp_path / "a.png"), Image.open(io.BytesIO(data))]
    chats = [[asking("")] for _ in range(len(sources) + 3)]
    parts = [{"type": "image", "image": source} for source in sources]
    parts += [{"type": "image_url", "image_url": {"url": it}} for it in (url, wrapped, sloppy)]
    for chat, part in zip(chats, parts, strict=True):
        chat[0]["content"] = [part]
    requests = [engine.prepare_chat(chat, SamplingParams()) for chat in chats]
    assert len({tuple(span.digest for span in request.spans) for request in requests}) == 1


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"", "not a JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a JPEG"),
        (file_of(picture(64, 64), "JPEG")[:900], "damaged"),
        (file_of(picture(64, 64))[:900], "damaged"),
        (png_header(12_000, 10_000), "12,000 by 10,000"),
        (png_header(60_000, 60_000), "110 megapixels"),
        (png_header(70_000, 1), "65,535 pixels a side"),
        (bytes(48 * 2**20 + 1), "48 MiB"),
        ({"url": "data:image/png;base64,A"}, "base64"),
        ({"url": "https://localhost/a.png"}, "not fetched"),
        ({"url": __file__}, "not fetched"),
    ],
    ids=range(11),
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_picture_is_named(load, source, words):
    part = (
        {"type": "image_url", "image_url": source}
        if isinstance(source, dict)
        else asking(source)["content"][0]
    )
    chat = [asking(picture(9, 9), "and")]
    chat[0]["content"].append(part)
    with pytest.raises(PictureError, match=words) as caught:
        load("idefics3").prepare_chat(chat, SamplingParams())
    assert caught.value.param == "messages[0].content[2]" and caught.value.param in str(caught.value)


def test_too_many_pictures_or_pixels_are_refused_before_any_is_decoded(load):
    engine = load("gemma3-sees")
    for count, size, words in ((101, 8, "limit of 100"), (8, 9000, "600 megapixels")):
        with pytest.raises(PictureError, match=words):
            engine.prepare_chat([asking(*[png_header(size, size)] * count)], SamplingParams())
