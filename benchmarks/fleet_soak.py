"""Three replicas behind a round-robin balancer, with real PostgreSQL and S3: is any input, world or clip lost?

    python benchmarks/fleet_soak.py [--rounds 5] [--players 4]

In each round a replica is killed, one is frozen and woken, all are rolled, and both services are killed and started.
It needs the programs that .ci/run installs. It ends with a traceback if a check fails.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.fleet.replicas import Fleet
from tests.fleet.soak import Soak
from tests.services import S3, PostgreSQL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--players", type=int, default=4)
    options, started = parser.parse_args(), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="worldreel-soak-"))
    print(f"the replicas' logs are in {folder}", flush=True)
    with PostgreSQL() as postgresql, S3() as s3, Fleet(folder, postgresql, s3, 3) as fleet:
        soak = Soak(fleet, options.players)
        soak.run(options.rounds)
    counts = {
        "chunks": sum(player.chunks for player in soak.players),
        "resumes": sum(player.resumes for player in soak.players),
        "prompts": sum(len(player.prompts) for player in soak.players),
        "clips": len(soak.clips),
        "seconds": round(time.monotonic() - started),
    }
    print("PASS:", ", ".join(f"{count} {name}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
