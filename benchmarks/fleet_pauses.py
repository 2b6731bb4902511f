"""For how long does a viewer's picture stand still when its replica is rolled, and when it is killed?

    python benchmarks/fleet_pauses.py [--rounds 3]

Two replicas of the demo, with real PostgreSQL and S3, behind a round-robin balancer. The viewer paces its stream as the
page does. Before each fault it has played for long enough that the restore is a full one.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.fleet.player import FPS, Player
from tests.fleet.replicas import Fleet
from tests.harness import Server, wait_for
from tests.services import S3, PostgreSQL

LONG_ENOUGH_S, SETTLE_S = 15, 2


def play_for(player: Player, seconds: float) -> None:
    frames = len(player.frames) + seconds * FPS
    wait_for(lambda: len(player.frames) >= frames, 300)


def pause_s(fleet: Fleet, player: Player, fault: str) -> float:
    """All the time for which the picture stood still, from the signal until the viewer has settled elsewhere."""
    owner: Server = fleet.owner(player.start["session_id"])
    stalls, resumes = len(player.stalls), player.resumes
    getattr(owner.process, fault)()
    owner.process.wait()
    wait_for(lambda: player.resumes > resumes)
    play_for(player, SETTLE_S)
    paused_s = sum(player.stalls[stalls:])
    fleet.start(fleet.replicas.index(owner))
    return paused_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    os.environ["OMP_NUM_THREADS"] = "1"  # replicas would have a machine each, so each gets a core of its own
    with (
        tempfile.TemporaryDirectory() as folder,
        PostgreSQL() as postgresql,
        S3() as s3,
        Fleet(Path(folder), postgresql, s3, 2, model="demo") as fleet,
        ThreadPoolExecutor(1) as thread,
    ):
        (model,) = fleet.replicas[0].http.get("/v1/models").json()["data"]
        player = Player(fleet.front, seed=1, prompt=model["default_prompt"], chunk_frames=model["play_chunk_frames"])
        thread.submit(player.play, lambda: False)
        try:
            play_for(player, LONG_ENOUGH_S)
            print(f"with no fault: {sum(player.stalls):.2f} s of pauses in {LONG_ENOUGH_S} s", flush=True)
            for name, fault in [("rolled", "terminate"), ("killed", "kill")] * rounds:
                print(f"{name}: {pause_s(fleet, player, fault):.2f} s", flush=True)
        finally:
            player.gives_up = True


if __name__ == "__main__":
    main()
