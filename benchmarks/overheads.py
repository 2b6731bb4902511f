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
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.timing import Stopwatch
from worldreel.engine.ledger.rows import Run, complete_row, start_row
from worldreel.engine.ledger.store import Ledger
from worldreel.engine.link.messages import Done, Ready, Work
from worldreel.server.schedule.admission import Admission
from worldreel.server.schedule.metrics import Metrics
from worldreel.tools.bench.receipt import RANK_STAGES

CHUNK_MS = 375  # the fastest goal: 32 fps
MOST_SHARE = 0.005
LEDGER_ROWS = 1000


def ledger_ms(folder: Path) -> float:
    config = EngineConfig(model="random:14b", ranks=4)
    card = {"device_name": "NVIDIA H200", "attention": "flash3", "slots": 1, "torch_version": torch.__version__}
    ready = Ready(device="cuda", load_s=0, warm_up_s=0, **card)  # so that there is an MFU
    run = Run(config, find_model(config), ready)
    work = Work(camera_frames=3, encoded_frames=0, text_rows=512, new_prompt=False)
    metrics = Metrics(Admission(1, 0), lambda: True, lambda: 0)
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


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        share = (ms := ledger_ms(Path(folder))) / CHUNK_MS
    print(f"{'PASS' if share < MOST_SHARE else 'FAIL'}: {ms:.2f} ms, {share:.2%} of {CHUNK_MS} ms; the limit is 0.5%")
    sys.exit(share >= MOST_SHARE)


if __name__ == "__main__":
    main()
