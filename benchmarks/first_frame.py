"""How long do a chunk's first frames take from decoded to sent?

    python benchmarks/first_frame.py

A real server runs the quick test model. That model makes noise, the encoders' worst case, so its frames are exchanged
for a pan across a photograph as they reach the front end. The rank goes on decoding meanwhile, as it would on a CPU.
The time ends when the socket has taken the message, and comes from an event's entry in the ledger and in /metrics.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from worldreel import cli
from worldreel.engine.driver.driver import Driver
from worldreel.engine.driver.events import ChunkMade, FramesDecoded
from worldreel.engine.driver.session import Session
from worldreel.engine.shapes import parse_size

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.harness import QUICK, Server

MOST_MS = 30
FORMATS = ("raw", "jpeg", "m4s")
PHOTO = Path(__file__).parents[1] / "tests/data/photo.jpg"
PAN_PIXELS = 256


def show_photograph(size: str) -> None:
    """In the server's process."""
    (width, height), make = parse_size(size), Driver.make
    wide = np.array(Image.open(PHOTO).resize((width + PAN_PIXELS, height)))
    pan = np.stack([wide[:, left : left + width] for left in range(0, PAN_PIXELS, 2)])

    def exchanged(part: FramesDecoded) -> FramesDecoded:
        first = part.first_frame % (len(pan) - 4)
        return replace(part, frames=pan[first : first + len(part.frames)])

    def make_photographs(
        driver: Driver, session: Session, queue_ms: float, on_frames: Callable[[FramesDecoded], object]
    ) -> ChunkMade | None:
        return make(driver, session, queue_ms, lambda part: on_frames(exchanged(part)))

    Driver.make = make_photographs  # type: ignore[assignment, method-assign]


def times_ms(server: Any, size: str, format: str, chunks: int) -> list[float]:
    def total_ms() -> float:
        return 1000 * server.metric("key_to_frame_seconds_sum", until="sent")

    # A short window and one step only make the model quicker.
    options = {"sink": 0, "window": 3, "num_inference_steps": 1, "delivery": "latent_frame", "lockstep": True}
    times = []
    with server.stream(size=size, format=format, **options) as viewer:
        for chunk in range(1 + chunks):
            before_ms = total_ms()
            viewer.hold("w")
            viewer.send("session.step")
            first, *_ = [viewer.chunk() for _ in range(3)]
            if chunk:  # the first has one frame, and opens the encoder
                (event,) = first["events"]
                times.append(total_ms() - before_ms - event["wait_ms"] - event["denoise_ms"] - event["decode_ms"])
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", default="832x480")
    parser.add_argument("--chunks", type=int, default=7, help="for each format")
    args, passed = parser.parse_args(), True
    command = [sys.executable, os.path.abspath(__file__), "--as-server", args.size]
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder, "data"), command=command, model=QUICK, max_size=args.size, max_streams=1) as server,
    ):
        for format in FORMATS:
            times = times_ms(server, args.size, format, args.chunks)
            passed &= (median := statistics.median(times)) < MOST_MS
            print(f"{'PASS' if median < MOST_MS else 'FAIL'}: {format}: median {median:.1f} ms, most {max(times):.1f}")
    print(f"{args.size}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}; the limit is {MOST_MS} ms")
    sys.exit(not passed)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--as-server"]:
        show_photograph(sys.argv[2])
        del sys.argv[1:3]
        cli.main()
    else:
        main()
