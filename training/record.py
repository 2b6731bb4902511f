"""Records the README's animation through the public `Engine`: `python -m training.record`."""

from pathlib import Path
from typing import Annotated

import typer
from PIL import Image, ImageDraw, ImageFont

from worldreel import Engine

UPSCALE, BAR = 4, 26
# The keys held, for how many chunks, and the prompt.
SCRIPT = [
    ("w", 2, "noon"),
    ("l", 2, "noon"),
    ("w", 2, "sunset"),
    ("wj", 2, "night"),
    ("d", 1, "snow"),
    ("w", 2, "snow"),
]


def captioned(frame: Image.Image, keys: str, prompt: str) -> Image.Image:
    width, height = frame.size
    page = Image.new("RGB", (width, height + BAR))
    page.paste(frame)
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(14)
    draw.text((8, height + BAR / 2), f'keys: {keys}    prompt: "{prompt}"', font=font, anchor="lm")
    draw.text((width - 8, height + BAR / 2), f"demo model, upscaled {UPSCALE}x", font=font, anchor="rm")
    return page


def main(
    model: Annotated[str, typer.Option(help="demo, or a folder written by the trainer.")] = "demo",
    out: Annotated[Path, typer.Option(help="An animated .webp or .gif.")] = Path("docs/media/demo.webp"),
    seed: int = 0,
) -> None:
    pages = []
    with Engine(model) as engine, engine.stream(seed=seed, upscale=UPSCALE) as stream:
        for keys, chunks, prompt in SCRIPT:
            stream.hold(keys)
            stream.set_prompt(prompt)
            for _ in range(chunks):
                pages += [captioned(Image.fromarray(frame), keys, prompt) for frame in next(stream).frames]
    pages[0].save(out, save_all=True, append_images=pages[1:], duration=round(1000 / 16), loop=0, quality=70)


if __name__ == "__main__":
    typer.run(main)
