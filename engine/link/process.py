"""Starting and ending one rank's process."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import IO

log = logging.getLogger("worldreel.ranks")

SECRET_VARIABLE = "WORLDREEL_RANK_SECRET"
EXIT_S = 30
STDERR = 2  # where a rank's output goes by default, since standard output belongs to the command's own result
MAX_LINE_BYTES = 2**16


def local_variables(rank: int, ranks: int) -> dict[str, str]:
    """What torchrun would set, for ranks that are all on this machine."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    interfaces = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return {name: str(value) for name, value in places.items()} | interfaces


def spawn_rank(
    argument: str, variables: Mapping[str, str], module: str = "worldreel.engine.ranks.main", output: IO | int = STDERR
) -> subprocess.Popen:
    """Runs the module's `main`. A rank exits when its standard input closes, so it cannot outlive this process."""
    # -P keeps a user's own files out of the way; appending keeps installed packages in their usual order.
    start = f"import sys; sys.path.append({str(Path(__file__).parents[3])!r}); import {module} as m; m.main()"
    return subprocess.Popen(
        [sys.executable, "-P", "-c", start, argument],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.STDOUT,
        env={**os.environ, **variables},
        process_group=0,  # Ctrl-C is for the front end, which drains first
    )


def spawn_logged_rank(endpoint: str, variables: Mapping[str, str]) -> subprocess.Popen:
    """A rank whose output becomes lines of our log, so that it never waits for whoever reads the log."""
    process = spawn_rank(endpoint, variables, output=subprocess.PIPE)
    threading.Thread(target=_log_lines, args=(process.stdout,), name="rank output", daemon=True).start()
    return process


def _log_lines(pipe: IO[bytes]) -> None:
    with pipe:
        while line := pipe.readline(MAX_LINE_BYTES):
            log.info("%s", line.decode(errors="replace").rstrip())


def end_rank(process: subprocess.Popen) -> None:
    process.kill()  # a stopped or hung rank ignores anything gentler, and none has anything to save
    try:
        process.wait(EXIT_S)
    except subprocess.TimeoutExpired:
        log.error("process %d was killed and has not exited; its GPU's driver may be stuck", process.pid)
    if process.stdin is not None:
        process.stdin.close()


def describe_exit(code: int) -> str:
    names = {-known: known.name for known in signal.Signals}
    return f"was killed by {names[code]}" if code in names else f"exited with status {code}"
