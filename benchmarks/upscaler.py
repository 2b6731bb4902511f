"""Is the demo's upscaler nearer to the renderer than bicubic enlargement, and as steady?

    python benchmarks/upscaler.py [--scenes N] [--upscaler FILE] [--picture FILE]

Both enlarge the same 96x64 frames of scenes that training cannot use, and the renderer draws the truth at 384x256. The
goals are 1.5 dB on the decoder's frames of the true latents, and no more flicker in any case. In the DiT's own frames
the outlines are a little out of place, which no upscaler can mend.
"""

import argparse
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean, median

import torch
from PIL import Image
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))
from training.evaluate import FIRST_SEED, psnr
from training.playback import Player, Trial
from training.sharpness import bicubic, decoded, flicker, upscaled
from training.upscaler import SCALE
from worldreel.engine.checkpoints.locate import DEMO
from worldreel.engine.checkpoints.upscaler import OWN_UPSCALER
from worldreel.engine.heap import reuse_freed_memory

PLAYED = "The DiT's frames, moving"
TIMED_FRAMES = 64


def cases(player: Player, seed: int) -> dict[str, tuple[Tensor, Tensor]]:
    """Small frames, and the truth."""
    moving, still = Trial.draw(seed, chunks=1, moving=True), Trial.draw(seed, chunks=2, hold="")
    truth = moving.truth(scale=SCALE)
    return {
        "True latents, moving": (decoded(moving), truth),
        PLAYED: (player.play(moving), truth),
        "The DiT's frames, still": (player.play(still)[9:], still.truth(slice(1), scale=SCALE)),
    }


def frame_ms(file: Path) -> float:
    started = time.process_time()
    upscaled(torch.randint(256, (TIMED_FRAMES, 64, 96, 3), dtype=torch.uint8), file)
    return 1000 * (time.process_time() - started) / TIMED_FRAMES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scenes", type=int, default=12)
    parser.add_argument("--upscaler", type=Path, default=DEMO / OWN_UPSCALER)
    parser.add_argument("--picture", type=Path, help="for a frame of the DiT's in each look: bicubic above, ours below")
    options = parser.parse_args()
    torch.set_num_threads(1)
    reuse_freed_memory()  # as a rank does
    player, scores, shown = Player("demo", chunk_frames=1), defaultdict(list), []
    for seed in range(FIRST_SEED, FIRST_SEED + options.scenes):
        for name, (small, truth) in cases(player, seed).items():
            both = bicubic(small), upscaled(small, options.upscaler)
            scores[name].append([measure(frames, truth) for measure in (psnr, flicker) for frames in both])
            if name == PLAYED:
                shown.append(torch.cat([frames[-1] for frames in both]))
    for name, rows in scores.items():
        before, after, flicker_before, flicker_after = map(mean, zip(*rows, strict=True))
        least = min(ours - plain for plain, ours, *_ in rows)
        print(f"{name}: {before:.2f} dB bicubic, {after:.2f} dB upscaled (the least gain is {least:.2f})")
        print(f"  flicker: {flicker_before:.2f} levels bicubic, {flicker_after:.2f} upscaled")
    print(f"A frame takes {median(frame_ms(options.upscaler) for _ in range(3)):.1f} ms of one thread's CPU time")
    if options.picture:
        Image.fromarray(torch.cat(shown[:4], dim=1).numpy()).save(options.picture)


if __name__ == "__main__":
    main()
