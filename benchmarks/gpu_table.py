"""Time Worldreel beside the peer on one card or four, and print the table of docs/performance.md.

    make gpu-table ARGS="--cards 4"

Each row is a process, and the most important run first. Whatever a row has measured is saved at once, and the table is
written again after each. A second run does only the rows that did not finish.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from gpu_report import make_table

from worldreel.engine.config import DEFAULT_DATA_DIR
from worldreel.engine.files import whole_file

FAST, FP8 = {"precision": "fast"}, {"precision": "fast", "fp8_attention": True}


def commands(args: argparse.Namespace) -> dict[str, list[str]]:
    """For each row, a script in this folder and its arguments."""
    model, frames = ["--model", args.model, "--size", args.size], str(args.out / "exact-frames.npz")

    def ours(row: str, options: dict, *more: str, size: str = args.size) -> dict[str, list[str]]:
        shared = {"model": args.model, "ranks": args.cards, "max_size": args.size, "data_dir": str(args.data_dir)}
        shared["max_streams"] = 1  # each slot has a warm-up of its own
        return {row: ["gpu_row.py", json.dumps(shared | options), size, str(args.out / row), *more]}

    def peer(attention: str, *more: str) -> dict[str, list[str]]:
        return {f"peer-{attention}": ["peer.py", *model, "--ranks", str(args.cards), "--attention", attention, *more]}

    rows = ours("exact", {}, "--keep", frames) | peer("flash3", "--compile") | {"decoder": ["decoder.py", *model]}
    rows |= peer("cudnn", "--compile") | ours("fast", FAST, "--compare", frames) | ours("fp8", FP8, "--compare", frames)
    if args.cards > 1:
        rows |= ours("exact-no-overlap", {"overlap": False}) | ours("fp8-no-overlap", FP8 | {"overlap": False})
    else:
        share = ["rank_share.py", *model, "--data-dir", str(args.data_dir)]
        rows |= {"four": share, "four-fp8": [*share, "--precision", "fast", "--fp8-attention"]}
    rows |= ours("small", {"model": args.small_model, "ranks": 1}) | ours("photo", {}, size=args.photo_size)
    abot = {"model": args.abot_model, "ranks": 1, "max_size": args.abot_size}
    rows |= ours("abot", abot, size=args.abot_size)
    rows |= ours("abot-fast", abot | FAST | {"decoder": "tiny"}, size=args.abot_size)
    return rows | ours("exact-cudnn", {"attention": "cudnn"}) | peer("sdpa") | {"rates": ["rates.py", *model]}


def run_row(command: list[str], file: Path, seconds: float) -> dict:
    """The row's result: what it printed, line by line, and why it did not finish if it did not."""
    result, log = {"command": command, "measured": {}, "failure": "interrupted"}, file.with_suffix(".log")

    def save() -> None:
        with whole_file(file) as partial:
            partial.write_text(json.dumps(result, indent=1))

    def stop() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # ranks end with their parent

    script = [sys.executable, str(Path(__file__).with_name(command[0])), *command[1:]]
    with log.open("w") as errors:
        process = subprocess.Popen(script, stdout=subprocess.PIPE, stderr=errors, text=True, process_group=0)
    timer = threading.Timer(seconds, stop)
    timer.start()
    try:
        for line in process.stdout:
            if line.startswith('{"'):  # libraries print too
                result["measured"] |= json.loads(line)
                save()
        status, late = process.wait(), not timer.is_alive()
    finally:
        timer.cancel()
        stop()
    why = log.read_text(errors="replace").strip().rpartition("\n")[2][:300] or f"exit status {status}"
    result["failure"] = None if status == 0 else "out of time" if late else why
    save()
    return result


def count_cards() -> int:
    import torch

    return 4 if torch.cuda.device_count() >= 4 else 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help="run only these, even if they have finished before")
    parser.add_argument("--cards", type=int, choices=(1, 2, 4), help="4 if there are that many, or else 1")
    parser.add_argument("--out", type=Path, help="runs/gpu-table-CARDS")
    parser.add_argument("--row-minutes", type=float, default=20, help="a row that takes longer is stopped")
    parser.add_argument("--model", default="random:14b")
    parser.add_argument("--small-model", default="random:1.3b")
    parser.add_argument("--abot-model", default="random:abot-5b")
    parser.add_argument("--abot-size", default="1280x704")
    parser.add_argument("--size", default="832x480")
    parser.add_argument("--photo-size", default="720x544", help="one that a photograph gets")
    parser.add_argument("--data-dir", type=Path, default=DEFAULT_DATA_DIR)
    args = parser.parse_args()
    args.cards = args.cards or count_cards()
    args.out = args.out or Path(f"runs/gpu-table-{args.cards}")
    rows = commands(args)
    if unknown := set(args.rows) - rows.keys():
        parser.error(f"no row is called {min(unknown)}; choose from {', '.join(rows)}")
    files = {row: args.out / f"{row}.json" for row in rows}
    results = {row: json.loads(file.read_text()) for row, file in files.items() if file.exists()}
    if any(result["command"] != rows[row] for row, result in results.items()):
        parser.error(f"{args.out} holds rows that were made with other options; choose another --out")
    args.out.mkdir(parents=True, exist_ok=True)
    wanted = args.rows or [row for row in rows if row not in results or results[row]["failure"]]
    for row in wanted:
        started = time.monotonic()
        results[row] = run_row(rows[row], files[row], 60 * args.row_minutes)
        print(f"{row}: {results[row]['failure'] or 'done'} ({time.monotonic() - started:.0f} s)", file=sys.stderr)
        (args.out / "table.md").write_text(make_table(results, args.cards))
    print(make_table(results, args.cards), end="")
    sys.exit(any(results[row]["failure"] for row in wanted))


if __name__ == "__main__":
    main()
