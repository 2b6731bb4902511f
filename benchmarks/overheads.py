"""What does the ledger add to a chunk?

    python benchmarks/overheads.py

CPU time on all threads to time a chunk of the 14B on four ranks, build its row, store it twice and update the metrics.
"""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.device.timing import Stopwatch
from worldreel.engine.ledger.entry import LedgerEntry
from worldreel.engine.ledger.rows import Run, start_row
from worldreel.engine.link.messages import Done, Ready, Work
from worldreel.server.config import ServerConfig
from worldreel.server.service import Service
from worldreel.tools.bench.receipt import RANK_STAGES

CHUNK_MS = 375  # the fastest goal: 32 fps
MOST_SHARE = 0.005
LEDGER_ROWS = 1000


def ledger_ms(folder: Path) -> float:
    config = ServerConfig(model="random:14b", ranks=4, data_dir=folder, ledger_rows=LEDGER_ROWS // 2)
    card = {"device_name": "NVIDIA H200", "attention": "flash3", "slots": 1, "torch_version": torch.__version__}
    ready = Ready(device="cuda", load_s=0, warm_up_s=0, **card)  # so that there is an MFU
    run = Run(config, find_model(config), ready)
    work = Work(camera_frames=3, encoded_frames=0, text_rows=512, new_prompt=False)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with closing(Service(config, run.spec)) as service:
        ledger, metrics = service.ledger, service.metrics
        started = time.process_time()
        for chunk in range(LEDGER_ROWS):
            watch = Stopwatch(device)
            for stage in RANK_STAGES:
                with watch.stage(stage):
                    pass
            times = watch.read(*RANK_STAGES)
            row = start_row(run, "session", chunk, config.largest, run.spec.preset, work, times)
            entry = LedgerEntry(row, run, ledger)
            metrics.observe_chunk(entry.commit([Done(times=times) for _ in range(config.ranks)]), "stream")
            metrics.observe_delivery(entry.update(encode_ms=1.0, sent_s=1.0, delivery_interval_ms=1.0), "stream")
    return 1000 * (time.process_time() - started) / LEDGER_ROWS


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        share = (ms := ledger_ms(Path(folder))) / CHUNK_MS
    print(f"{'PASS' if share < MOST_SHARE else 'FAIL'}: {ms:.2f} ms, {share:.2%} of {CHUNK_MS} ms; the limit is 0.5%")
    sys.exit(share >= MOST_SHARE)


if __name__ == "__main__":
    main()
