"""Starting and ending one rank's process."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

SECRET_VARIABLE = "WORLDREEL_RANK_SECRET"


def spawn_rank(endpoint: str, variables: Mapping[str, str]) -> subprocess.Popen:
    """The rank exits when its standard input closes, so it cannot outlive this process, however that ends."""
    # -P keeps a user's own engine.py out of the way; appending keeps installed packages in their usual order.
    start = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); import engine.ranks.main as m; m.main()"
    return subprocess.Popen(
        [sys.executable, "-P", "-c", start, endpoint],
        stdin=subprocess.PIPE,
        stdout=2,  # standard output belongs to the command's own result
        env={**os.environ, **variables},
        process_group=0,  # Ctrl-C is for the front end, which drains first
    )


def end_rank(process: subprocess.Popen) -> None:
    process.kill()  # a stopped or hung rank ignores anything gentler, and none has anything to save
    process.wait()
    if process.stdin is not None:
        process.stdin.close()


def describe_exit(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
