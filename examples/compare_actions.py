"""Try two actions from one state of a world. Needs the gym extra, and no server."""

import gymnasium
import numpy as np

LEFT, RIGHT = [0, 0, -1, 0], [0, 0, 1, 0]  # forward, right, yaw, pitch

with gymnasium.make("worldreel.gym:Worldreel-v0", max_streams=2) as env:
    env.reset(seed=1)
    env.step(np.float32([1, 0, 0, 0]))
    here = env.unwrapped.snapshot()

    views = []
    for action in (LEFT, RIGHT, LEFT):
        env.reset(options={"snapshot": here})
        views.append(env.step(np.float32(action))[0].astype(int))

print(f"left and right differ by {np.abs(views[0] - views[1]).mean():.1f} levels")
print(f"left and left again differ by {np.abs(views[0] - views[2]).mean():.1f} levels")
