"""Replay one walk under two settings. Writes them side by side with their difference, and that difference over time.

python examples/replay_side_by_side.py played.walk --right '{"steps": 2}'
python examples/replay_side_by_side.py played.walk --model lingbot-14b --right '{"precision": "fast"}'
"""

import argparse
import json
from pathlib import Path

import numpy as np

import worldreel

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("walk", type=Path)
parser.add_argument("--model", default="demo")
parser.add_argument("--left", type=json.loads, default={}, help="Engine's options, as JSON")
parser.add_argument("--right", type=json.loads, default={"steps": 2}, help="the options to compare them with")
parser.add_argument("--out", type=Path, default=Path("side_by_side.mp4"), help="the table goes beside it, as .csv")
arguments = parser.parse_args()


def replay(options):
    with worldreel.Engine(**{"model": arguments.model} | options) as engine:  # one at a time, so each has the whole GPU
        return engine.generate(replay=arguments.walk)


left, right = replay(arguments.left), replay(arguments.right)
difference = np.maximum(left, right) - np.minimum(left, right)
np.concatenate([left, right, difference], axis=2).view(type(left)).save(arguments.out)

levels = difference.mean(axis=(1, 2, 3))
table = arguments.out.with_suffix(".csv")
rows = np.column_stack([np.arange(len(levels)), levels])
np.savetxt(table, rows, fmt=["%d", "%.3f"], delimiter=",", header="frame,mean_difference", comments="")
for start in range(0, len(levels), left.fps):
    print(f"second {start // left.fps}: they differ by {levels[start : start + left.fps].mean():.2f} levels")
print(f"wrote {arguments.out} and {table}")
