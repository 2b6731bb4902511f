"""One start of the engine, for gpu_table.py. Each line of JSON that it prints adds to the one before."""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from worldreel.engine.config import EngineConfig
from worldreel.engine.driver.local import LocalEngine
from worldreel.engine.errors import GenerationError, InputError
from worldreel.engine.shapes import parse_size
from worldreel.tools.bench.local import LocalBench
from worldreel.tools.bench.receipt import WARM_UP, write_receipt

MEASURED_CHUNKS, HELD_CHUNKS = 10, 3


def frame_error(frames: list[np.ndarray], exact: list[np.ndarray]) -> dict:
    """Root mean square difference in levels of 255, for each chunk, and the PSNR over all of them."""
    squares = [float(np.square(a.astype(np.float32) - b).mean()) for a, b in zip(frames, exact, strict=True)]
    mean = float(np.average(squares, weights=[len(chunk) for chunk in frames]))
    return {"rms_by_chunk": np.sqrt(squares).tolist(), "psnr_db": 10 * math.log10(255**2 / mean) if mean else math.inf}


def measure(config: EngineConfig, size: str, out: Path, keep: Path | None, compare: Path | None) -> Iterator[dict]:
    """The chunk's time comes first, so that a row that is stopped later still has it."""
    workload = {"size": size, "seed": 0, "held_keys": False, "format": "raw", "served": False}
    frames: list[np.ndarray] = []
    with closing(LocalEngine(config)) as engine:
        stream = LocalBench(engine, parse_size(size), 0, frames.append)
        run, rows = stream.run.describe(), stream.warm_up(held=False) + stream.chunks(MEASURED_CHUNKS, held=False)
        yield {"receipt": write_receipt(out, run, workload, rows)}
        if compare and compare.exists():
            yield {"error": frame_error(frames, list(np.load(compare).values()))}
        if keep:
            np.savez(keep, *frames)
            before = [old | {"phase": WARM_UP} for old in rows] + stream.chunks(1, True, WARM_UP)
            held = before + stream.chunks(HELD_CHUNKS, held=True)
            yield {"held": write_receipt(out / "held", run, workload | {"held_keys": True}, held)}
        try:
            rows += stream.trace(False, out / "trace")
        except GenerationError as error:  # some machines forbid profiling, and the times still stand
            print(f"no trace: {error}", file=sys.stderr)
        else:
            yield {"receipt": write_receipt(out, run, workload, rows), "trace": rows[-1]["trace"][0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("options", type=json.loads, help="the engine's, as JSON")
    parser.add_argument("size")
    parser.add_argument("out", type=Path, help="a folder for the receipt")
    parser.add_argument("--keep", type=Path, help="save the frames here, and time held keys too")
    parser.add_argument("--compare", type=Path, help="frames that were kept")
    args = parser.parse_args()
    try:
        for result in measure(EngineConfig.checked(**args.options), args.size, args.out, args.keep, args.compare):
            print(json.dumps(result), flush=True)
    except (InputError, GenerationError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
