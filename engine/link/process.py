"""Starting and ending one rank's process."""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

log = logging.getLogger("worldreel.ranks")

SECRET_VARIABLE = "WORLDREEL_RANK_SECRET"
EXIT_S = 30


def spawn_rank(endpoint: str, variables: Mapping[str, str]) -> subprocess.Popen:
    """The rank exits when its standard input closes, so it cannot outlive this process, however that ends."""
    # -P keeps a user's own files out of the way; appending keeps installed packages in their usual order.
    root = str(Path(__file__).parents[3])
    start = f"import sys; sys.path.append({root!r}); import worldreel.engine.ranks.main as m; m.main()"
    return subprocess.Popen(
        [sys.executable, "-P", "-c", start, endpoint],
        stdin=subprocess.PIPE,
        stdout=2,  # standard output belongs to the command's own result
        env={**os.environ, **variables},
        process_group=0,  # Ctrl-C is for the front end, which drains first
    )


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
