"""Rehearse the CUDA path with no GPU. It needs torch's CUDA build, which `make rehearse` installs."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rehearsal.cases import CASES


def run_here(name: str, layers: int | None, by_kernel: bool) -> list[str]:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a real card would answer in place of the pretended one
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path(sys.prefix) / "triton-cache"))
    from rehearsal.perform import perform
    from rehearsal.report import report
    from worldreel.engine.ledger.peaks import CARDS

    with tempfile.TemporaryDirectory(prefix="worldreel-") as folder:
        return report(perform(CASES[name], layers, Path(folder)), CARDS[CASES[name].gpu], by_kernel)


def run_apart(name: str, flags: list[str]) -> bool:
    """Each case changes torch for good, so it gets a process of its own."""
    started = time.monotonic()
    done = subprocess.run([sys.executable, "-m", "rehearsal", name, *flags], capture_output=True, text=True)
    verdict = "FAILED" if done.returncode else "passed"
    errors = done.stderr[-4000:] if done.returncode else ""
    print(f"== {name} {verdict} in {time.monotonic() - started:.0f} s\n{done.stdout}{errors}", flush=True)
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="rehearsal", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"All of them by default: {', '.join(CASES)}.")
    parser.add_argument("--kernels", action="store_true", help="Give a line for each kernel.")
    parser.add_argument("--layers", type=int, help="A shallower DiT, for a quick look.")
    options = parser.parse_args()
    names = options.cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(CASES)}")
    if len(names) == 1:
        sys.exit("\n".join(run_here(names[0], options.layers, options.kernels)) or None)
    flags = ["--kernels"] * options.kernels + [f"--layers={options.layers}"] * bool(options.layers)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(lambda name: run_apart(name, flags), names))
    failed = [name for name, ok in zip(names, passed, strict=True) if not ok]
    print(f"{len(names) - len(failed)} of {len(names)} cases passed. Nothing ran on a GPU: every time is a projection.")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else None)


main()
