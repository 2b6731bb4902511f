"""Make the table of docs/performance.md on one H100 or H200, offline, in under ten minutes.

    python benchmarks/gpu_table.py --baseline "COMMAND" [--baseline "COMMAND" ...]

A baseline command times the peer's DiT on a steady chunk; its last line of output is JSON with `median_ms`. The
fastest counts. Each row is a process with a time budget, and its result is written at once. A row that has a result
in --out is not run again, so a second call fills in whatever failed or ran out of time.
"""

import argparse
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from worldreel.engine.config import DEFAULT_DATA_DIR, EngineConfig
from worldreel.engine.driver.local import LocalEngine
from worldreel.engine.errors import GenerationError, InputError
from worldreel.tools.bench.local import LocalBench
from worldreel.tools.bench.receipt import WARM_UP, write_receipt

# Seconds, most wanted first; 570 in all. What a row leaves unused goes to the next.
BUDGETS = {"exact": 135, "baseline": 90, "decoder": 35, "fast": 90, "fp8": 75, "small": 55, "four": 45, "four-fp8": 45}
PRECISIONS: dict[str, dict] = {"fast": {"precision": "fast"}, "fp8": {"precision": "fast", "fp8_attention": True}}
COMPARED_CHUNKS, HELD_CHUNKS = 20, 3


def frame_error(frames: list[np.ndarray], exact: list[np.ndarray]) -> dict:
    """Root mean square difference in levels of 255, for each chunk, and the PSNR over all of them."""
    squares = [float(np.square(a.astype(np.float32) - b).mean()) for a, b in zip(frames, exact, strict=True)]
    mean = float(np.average(squares, weights=[len(chunk) for chunk in frames]))
    return {"rms_by_chunk": np.sqrt(squares).tolist(), "psnr_db": 10 * math.log10(255**2 / mean) if mean else math.inf}


def time_engine(row: str, args: argparse.Namespace) -> dict:
    """One start of the engine gives a receipt, a trace, the frames to compare and, for `exact`, the held keys too."""
    model = args.small_model if row == "small" else args.model
    shared = {"max_size": args.size, "data_dir": args.data_dir, "attention": "auto" if row == "fp8" else args.attention}
    config, folder = EngineConfig.checked(model=model, **shared, **PRECISIONS.get(row, {})), args.out / row
    workload = {"size": args.size, "seed": 0, "held_keys": False, "format": "raw", "served": False}
    frames: list[np.ndarray] = []
    with closing(LocalEngine(config)) as engine:
        stream = LocalBench(engine, config.largest, 0, frames.append)
        rows = stream.warm_up(held=False)
        rows += stream.chunks(COMPARED_CHUNKS - len(rows), held=False)
        result = {"receipt": write_receipt(folder, stream.run.describe(), workload, rows)}
        if row == "exact":
            before = [old | {"phase": WARM_UP} for old in rows] + stream.chunks(1, True, WARM_UP)
            held = before + stream.chunks(HELD_CHUNKS, held=True)
            result["held"] = write_receipt(
                args.out / "held", stream.run.describe(), workload | {"held_keys": True}, held
            )
        try:
            rows += stream.trace(False, folder / "trace")
            result["receipt"] = write_receipt(folder, stream.run.describe(), workload, rows)
            result["trace"] = rows[-1]["trace"][0]
        except GenerationError as error:  # some machines forbid profiling, and the times still stand
            print(f"no trace: {error}")
    exact_frames = config.home / "cache" / "gpu-table-frames.npz"  # hundreds of MB, so not among the results
    if row == "exact":
        exact_frames.parent.mkdir(parents=True, exist_ok=True)
        np.savez(exact_frames, *frames[:COMPARED_CHUNKS])
    elif row in PRECISIONS and (args.out / "exact.json").exists() and exact_frames.exists():
        result["error"] = frame_error(frames[:COMPARED_CHUNKS], list(np.load(exact_frames).values()))
    return result


def commands(row: str, args: argparse.Namespace) -> list[list[str]]:
    here, model = Path(__file__).parent, ["--model", args.model, "--size", args.size]
    if row == "baseline":
        return [shlex.split(command) for command in args.baseline]
    if row == "decoder":
        return [[sys.executable, str(here / "decoder.py"), *model]]
    if row.startswith("four"):
        precision = ["--precision", "fast", "--fp8-attention"] if row == "four-fp8" else ["--attention", args.attention]
        return [[sys.executable, str(here / "rank_share.py"), *model, "--data-dir", str(args.data_dir), *precision]]
    return [[sys.executable, __file__, *sys.argv[1:], "--row", row]]


def run_command(command: list[str], log: Path, deadline: float) -> dict | str:
    """The JSON that it printed last, or why there is none."""
    with log.open("w") as errors:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, process_group=0)
        try:
            output = process.communicate(timeout=max(0, deadline - time.monotonic()))[0]
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # ranks end with their parent
            process.wait()
    if process.returncode:
        return log.read_text().strip().rpartition("\n")[2][-200:] or f"exit status {process.returncode}"
    return json.loads(output.strip().rpartition("\n")[2]) | {"command": shlex.join(command)}


def run_rows(args: argparse.Namespace) -> dict[str, dict | str]:
    files = {row: args.out / f"{row}.json" for row in BUDGETS}
    results: dict[str, dict | str] = {row: json.loads(f.read_text()) for row, f in files.items() if f.exists()}
    missing = [row for row in BUDGETS if row not in results]
    deadline = time.monotonic()
    for row in missing:
        deadline += BUDGETS[row] * sum(BUDGETS.values()) / sum(BUDGETS[other] for other in missing)
        started, outcomes = time.monotonic(), []
        for index, command in enumerate(commands(row, args)):
            try:
                outcomes.append(run_command(command, args.out / f"{row}-{index}.log", deadline))
            except (OSError, ValueError) as error:
                outcomes.append(f"{type(error).__name__}: {error}")
        results[row] = outcomes[0] if outcomes else "no --baseline was given"
        if good := [outcome for outcome in outcomes if isinstance(outcome, dict)]:
            failed = [outcome for outcome in outcomes if isinstance(outcome, str)]
            results[row] = min(good, key=lambda one: one.get("median_ms", 0)) | {"failed": failed}
            files[row].write_text(json.dumps(results[row], indent=1))
        notes = [outcome if isinstance(outcome, str) else "done" for outcome in outcomes]
        print(f"{row}: {'; '.join(notes) or results[row]} ({time.monotonic() - started:.0f} s)", file=sys.stderr)
    return results


def make_table(results: dict) -> str:
    lines = ["| Row | Chunk, ms | fps | Against the baseline | Executed MFU | Target | Met |", "|---" * 7 + "|"]
    done, notes = {row: result for row, result in results.items() if isinstance(result, dict)}, []

    devices = [
        result.get("device") or result.get("receipt", {}).get("run", {}).get("device") for result in done.values()
    ]
    if rehearsal := any(device in ("cpu", "CPU") for device in devices):
        notes.append("This is a rehearsal on a CPU. The targets are for a GPU, so none is judged.")

    def add(name: str, ms: float, against: float | None, use: float | None, target: str, met: bool | None) -> None:
        cells = [name, f"{ms:.0f}", f"{12_000 / ms:.1f}", f"{against / ms:.2f}x" if against else "-"]
        cells += [
            f"{use:.0%}" if use else "-",
            target,
            {None: "-", True: "yes", False: "no"}[None if rehearsal else met],
        ]
        lines.append(f"| {' | '.join(cells)} |")

    def add_receipt(name: str, receipt: dict, against: float | None, speedup: float | None, limit: int = 0) -> None:
        ms, use = receipt["figures"]["ms"]["chunk"]["p50"], receipt["figures"]["mfu"]["dit"]["executed"]
        met = ms <= limit if limit else against / ms >= speedup if against and speedup else None
        add(name, ms, against, use, f"{limit} ms" if limit else f"{speedup}x" if speedup else "-", met)

    baseline = None
    if {"baseline", "decoder"} <= done.keys():
        baseline = done["baseline"]["median_ms"] + done["decoder"]["diffusers_ms"]
        add("Baseline: the peer's DiT and diffusers' decoder", baseline, baseline, None, "-", None)
        notes.append(f"Baseline DiT: {done['baseline']['median_ms']:.0f} ms by `{done['baseline']['command']}`.")
        notes += [f"Another baseline, perhaps faster, was not measured: {why}" for why in done["baseline"]["failed"]]
    for row, name, speedup in (("exact", "`exact`", 1.25), ("fast", "`fast`", 1.6), ("fp8", "FP8 attention", 2.0)):
        if row in done:
            add_receipt(name, done[row]["receipt"], baseline, speedup)
            notes += describe(name, done[row])
            if row == "exact":
                add_receipt("`exact`, keys held", done[row]["held"], baseline, None)
    if decoder := done.get("decoder"):
        ours, theirs = decoder["ours_ms"], decoder["diffusers_ms"]
        add("Decoder alone, against diffusers'", ours, theirs, decoder["mfu"], "2x", theirs / ours >= 2)
    if "small" in done:
        add_receipt(f"{done['small']['receipt']['run']['model']}, `exact`", done["small"]["receipt"], None, None, 750)
    for row, name, fps in (("four", "`exact`", 24), ("four-fp8", "FP8 attention", 32)):
        if share := done.get(row):
            met = share["projected_fps"] >= fps
            add(f"Projection for four cards, {name}", share["projected_ms"], None, None, f"{fps} fps", met)
            notes.append(f"Projection, {name}: {share['share_ms']:.0f} ms measured, {share['link_ms']:.0f} ms assumed.")
    notes += [f"Not measured, {row}: {results[row]}" for row in BUDGETS if row not in done]
    return "\n".join([*lines, "", *(f"- {note}" for note in notes)])


def describe(name: str, result: dict) -> list[str]:
    receipt = result["receipt"]
    run, times = receipt["run"], receipt["figures"]["ms"]
    stages = ", ".join(f"{stage} {times[stage]['p50']:.0f}" for stage in ("denoise", "decode", "cache_write"))
    notes = [
        f"{name}: {run['model']}, {receipt['workload']['size']}, {run['device_name']}, {run['attention']}; {stages} ms."
    ]
    if error := result.get("error"):
        rms = error["rms_by_chunk"]
        notes.append(
            f"{name} against `exact` over {COMPARED_CHUNKS} chunks of {run['model']}: PSNR {error['psnr_db']:.1f} dB; "
            f"RMS {rms[0]:.1f} levels in the first chunk, {rms[-1]:.1f} in the last."
        )
    if trace := result.get("trace"):
        longest = "; ".join(f"{ms:.0f} `{kernel[:60]}`" for kernel, ms in list(trace["kernels_ms"].items())[:6])
        busy = sum(trace["busy_ms"].values())
        notes.append(f"{name}, traced: GPU busy {busy:.0f} ms, {trace['host_waits']} host waits. In ms: {longest}.")
    return notes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", action="append", default=[], metavar="COMMAND")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-table"))
    parser.add_argument("--model", default="random:14b")
    parser.add_argument("--small-model", default="random:1.3b")
    parser.add_argument("--size", default="832x480")
    parser.add_argument("--attention", default="auto")
    parser.add_argument("--data-dir", type=Path, default=DEFAULT_DATA_DIR)
    parser.add_argument("--row", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.row:
        try:
            print(json.dumps(time_engine(args.row, args)))
        except (InputError, GenerationError) as error:
            sys.exit(str(error))
        return
    args.out.mkdir(parents=True, exist_ok=True)
    results = run_rows(args)
    table = make_table(results)
    (args.out / "table.md").write_text(table + "\n")
    print(table)
    sys.exit(any(isinstance(result, str) for result in results.values()))


if __name__ == "__main__":
    main()
