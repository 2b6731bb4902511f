"""What do the ledger and the server add to a chunk?

    python benchmarks/overheads.py

The ledger: CPU time, on all threads, to time a chunk of the 14B on four ranks, build its row, store it twice and update
the metrics. Serving: from decoded frames at the front end until a real server has sent the whole encoded chunk, which
is no earlier than its first byte. The test model makes noise, the encoders' worst case, so they are also timed alone on
a pan across a photograph.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import torch
from PIL import Image

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.timing import Stopwatch
from worldreel.engine.ledger.rows import Run, complete_row, start_row
from worldreel.engine.ledger.store import Ledger
from worldreel.engine.link.messages import Done, Ready, Work
from worldreel.engine.shapes import Size, parse_size
from worldreel.server.schedule.admission import Admission
from worldreel.server.schedule.metrics import Metrics
from worldreel.server.video.live import make_encoder
from worldreel.tools.bench.receipt import RANK_STAGES
from worldreel.tools.bench.remote import stream_rows

CHUNK_MS = 375  # the fastest goal: 32 fps
MOST_LEDGER_SHARE, MOST_SERVING_MS = 0.005, 30
LEDGER_ROWS = 1000
FORMATS = ("raw", "jpeg", "m4s")
TESTS = Path(__file__).parents[1] / "tests"


def ledger_ms(folder: Path) -> float:
    config = EngineConfig(model="random:14b", ranks=4)
    card = {"device_name": "NVIDIA H200", "attention": "flash3", "slots": 1, "torch_version": torch.__version__}
    ready = Ready(device="cuda", load_s=0, warm_up_s=0, **card)  # so that there is an MFU
    run = Run(config, find_model(config), ready)
    work = Work(camera_frames=3, encoded_frames=0, text_rows=512, new_prompt=False)
    metrics = Metrics(Admission(1, 0), lambda: True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with closing(Ledger(folder, LEDGER_ROWS // 2)) as ledger:
        started = time.process_time()
        for chunk in range(LEDGER_ROWS):
            watch = Stopwatch(device)
            for stage in RANK_STAGES:
                with watch.stage(stage):
                    pass
            times = watch.read(*RANK_STAGES)
            row = start_row(run, "session", chunk, config.largest, run.spec.preset, work, times)
            row.queue_ms = row.encode_ms = row.sent_s = row.delivery_interval_ms = 1.0
            complete_row(row, run, [Done(times=times) for _ in range(config.ranks)])
            ledger.put(row)
            metrics.observe_chunk(row, "stream")
            metrics.observe_delivery(row, "stream")
            ledger.put(row)
    return 1000 * (time.process_time() - started) / LEDGER_ROWS


def photograph_ms(format: str, size: Size, chunks: int = 10) -> float:
    lefts = range(0, 2 * 12 * chunks, 2)
    wide = np.array(Image.open(TESTS / "data/photo.jpg").resize((size.width + lefts.stop, size.height)))
    frames = np.stack([wide[:, left : left + size.width] for left in lefts])
    encoder, times = make_encoder(format, *size, 16), []
    for chunk in np.split(frames, chunks):
        started = time.perf_counter()
        encoder.encode(chunk)
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)


@contextmanager
def serving(model: str, size: str, folder: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--model", model, "--max-size", size, "--port", str(port), "--data-dir", folder]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([sys.executable, "-m", "worldreel", "serve", *options]) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/ready").is_success:
                        break
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=str(TESTS / "golden/checkpoint"))
    parser.add_argument("--size", default="832x480")
    parser.add_argument("--chunks", type=int, default=2, help="for each format, after a first one that does not count")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ms = ledger_ms(Path(folder))
        verdicts = [(ms < MOST_LEDGER_SHARE * CHUNK_MS, f"ledger: {ms:.2f} ms, {ms / CHUNK_MS:.2%} of {CHUNK_MS} ms")]
        with serving(args.model, args.size, folder) as url:
            for format in FORMATS:
                rows = stream_rows(url, None, parse_size(args.size), 0, 1 + args.chunks, True, format)[1:]
                total = statistics.median(1000 * (row["sent_s"] - row["decoded_s"]) for row in rows)
                encode = statistics.median(row["encode_ms"] for row in rows)
                megabytes = statistics.median(row["client"]["bytes"] for row in rows) / 1e6
                figures = f"{total:.1f} ms, {encode:.1f} of them encoding; {megabytes:.2f} MB"
                verdicts.append((total < MOST_SERVING_MS, f"serving {format}: {figures}"))
    print(f"{args.size}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}; the limits are 0.5% and 30 ms")
    alone = ", ".join(f"{format} {photograph_ms(format, parse_size(args.size)):.1f} ms" for format in FORMATS)
    print(f"encoding a photograph alone: {alone}")
    for passed, line in verdicts:
        print(f"{'PASS' if passed else 'FAIL'}: {line}")
    sys.exit(not all(passed for passed, _ in verdicts))


if __name__ == "__main__":
    main()
