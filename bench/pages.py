"""Pages whose text is known, drawn in Pillow's own font: a report with a table, and a receipt."""

import io
import textwrap
from base64 import b64encode

from PIL import Image, ImageDraw, ImageFont

TITLE = "Harbour dredging: third quarter"
PROSE = (
    "The channel was surveyed in July and again in September. Silt had gathered fastest beside the north "
    "pier, where the river meets the tide, and two fishing boats touched bottom there at low water.",
    "Work began on 14 August and took nineteen days, three of which were lost to wind. The spoil was tested, "
    "found clean, and spread on the salt marsh, as the licence requires. The table gives each berth's depth.",
)
TABLE = (
    ("Berth", "Before", "After", "Tonnes"),
    ("North pier", "2.1", "3.8", "4,260"),
    ("Fish quay", "2.9", "3.6", "1,175"),
    ("Ferry slip", "3.3", "4.0", "980"),
)
PAGE_TEXT = " ".join([TITLE, *PROSE, *(cell for row in TABLE for cell in row)])
RECEIPT = (("Coffee", "3.50"), ("Sandwich", "7.25"), ("Apple", "1.00"), ("TOTAL", "11.75"))


def page() -> Image.Image:
    image = Image.new("RGB", (1400, 1000), "white")
    draw, top = ImageDraw.Draw(image), 170
    draw.text((120, 80), TITLE, "black", ImageFont.load_default(44))
    font = ImageFont.load_default(28)
    for paragraph in PROSE:
        for line in textwrap.wrap(paragraph, 84):
            draw.text((120, top), line, "black", font)
            top += 40
        top += 30
    for row in TABLE:
        for column, cell in enumerate(row):
            left = 120 + 280 * column
            draw.rectangle((left, top, left + 280, top + 56), outline="black", width=2)
            draw.text((left + 16, top + 12), cell, "black", font)
        top += 56
    return image


def receipt(shade: int = 255) -> Image.Image:
    """1,024 by 512 pixels."""
    image = Image.new("RGB", (1024, 512), (255, 255, shade))
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(48)
    draw.text((512, 60), "CORNER CAFE", "black", ImageFont.load_default(60), anchor="mm")
    for line, (item, price) in enumerate(RECEIPT):
        draw.text((200, 140 + 80 * line), item, "black", font)
        draw.text((824, 140 + 80 * line), price, "black", font, anchor="ra")
    return image


def image_part(image: Image.Image) -> dict[str, object]:
    """The picture as a part of a chat message."""
    file = io.BytesIO()
    image.save(file, "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"},
    }


def error_rate(expected: list[str] | str, found: list[str] | str) -> float:
    """The edits that turn one into the other, as a percentage of the expected characters or words."""
    costs = list(range(len(found) + 1))
    for done, wanted in enumerate(expected, 1):
        previous, costs = costs, [done]
        for at, given in enumerate(found):
            costs.append(min(previous[at] + (wanted != given), previous[at + 1] + 1, costs[at] + 1))
    return 100 * costs[-1] / len(expected)
