"""Does a batch of ten times the lines take more memory?

    OMP_NUM_THREADS=1 python benchmarks/batch_memory.py

Each size runs `generate --batch` in a fresh process, on the tests' quick model with clips of one frame. Exits with 1
if the peak of the command, or of its rank, grows by more than 5%.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

TESTS = Path(__file__).resolve().parents[1] / "tests"


def peaks_mb(lines: int) -> tuple[float, float]:
    """The resident memory of the command, and of its largest child."""
    shot = {"prompt": "a lake", "input_reference": str(TESTS / "golden/image.png"), "size": "32x32", "num_frames": 1}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "shots.jsonl").write_text(f"{json.dumps(shot)}\n" * lines)
        flags = ["--batch", "shots.jsonl", "--out", "clips", "--model", TESTS / "quick", "--data-dir", "data"]
        command = [sys.executable, "-m", "worldreel", "generate", "--device", "cpu", *map(str, flags)]
        process, own, rank = psutil.Popen(command, cwd=folder, stderr=subprocess.DEVNULL), 0, 0
        while process.poll() is None:
            with suppress(psutil.Error):
                own = max(own, process.memory_info().rss)
                rank = max([rank, *(child.memory_info().rss for child in process.children(recursive=True))])
            time.sleep(0.1)
    if process.returncode:
        sys.exit(f"the batch exited with {process.returncode}")
    return own / 1e6, rank / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=100, help="of the smaller batch")
    lines = parser.parse_args().lines
    peaks = {count: peaks_mb(count) for count in (lines, 10 * lines)}
    for count, (own, rank) in peaks.items():
        print(f"{count} lines: the command peaks at {own:.0f} MB, and its rank at {rank:.0f} MB")
    sys.exit(any(large > 1.05 * small for small, large in zip(*peaks.values(), strict=True)))


if __name__ == "__main__":
    main()
