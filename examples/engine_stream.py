"""Generate inside this program, with no server: python examples/engine_stream.py photo.jpg [MODEL] [SIZE]"""

import sys

from PIL import Image

import worldreel

image, model, size = [*sys.argv[1:], None, None][:3]

with worldreel.Engine(model or "demo") as engine, engine.stream("A slow walk along a lake", image, size=size) as stream:
    stream.hold("w")
    for chunk in stream:
        print(f"chunk {chunk.index}: {chunk.frames.shape}, denoised in {chunk.ledger['denoise_ms']:.0f} ms")
        if chunk.index == 1:
            stream.hold("wl")
            stream.set_prompt("The same lake at night")
        if chunk.index == 3:
            Image.fromarray(chunk.frames[-1]).save("last_frame.png")
            break
