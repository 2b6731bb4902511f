"""Pictures for the docs."""

from PIL import Image, ImageDraw
from torch import Tensor

from training.world import HEIGHT, WIDTH

CAPTION, GAP = 14, 2  # pixels


def contact_sheet(rows: list[Tensor], captions: list[str]) -> Image.Image:
    """Each row is uint8 frames [len(captions), H, W, 3]."""
    sheet = Image.new("RGB", (len(captions) * (WIDTH + GAP) - GAP, CAPTION + len(rows) * (HEIGHT + GAP) - GAP), "white")
    for column, caption in enumerate(captions):
        left = column * (WIDTH + GAP)
        ImageDraw.Draw(sheet).text((left + 2, 1), caption, fill="black")
        for row, frames in enumerate(rows):
            sheet.paste(Image.fromarray(frames[column].numpy()), (left, CAPTION + row * (HEIGHT + GAP)))
    return sheet
