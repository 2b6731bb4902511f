"""Camera results are kept by move, and a chunk reads the same bits whatever else has been kept."""

import random

import torch

from tests.in_process import Case, Rollout
from worldreel.engine.inputs.camera import Intrinsics, Rig
from worldreel.engine.link.messages import Open
from worldreel.engine.models.rays import ray_tokens
from worldreel.engine.shapes import Size


def motions(*keys):
    return [tuple(Rig().press(held).flat) for held in keys]


@torch.no_grad()
def test_the_least_recently_used_move_makes_room():
    runtime = Case("path").runtime()
    runtime.camera.capacity, stream = 4, Rollout(runtime, size="32x16").stream
    chunks = "wad", "wws", "adw", "jjj", "swa", "wja"  # j pushes out s, and s then d
    assert [runtime.camera.update(stream, motions(*keys))[1] for keys in chunks] == [3, 1, 0, 1, 1, 0]


@torch.no_grad()
def test_streams_of_any_size_and_lens_read_their_own_moves():
    runtime, chance = Case("path").runtime(), random.Random(0)
    dit, runtime.camera.capacity = runtime.forward.dit, 7
    for slot, (width, height, focal) in enumerate([(32, 16, 500), (16, 32, 500), (48, 32, 500), (32, 16, 20)]):
        size, lens = Size(width, height), Intrinsics(focal, focal, 8, 8)
        runtime.open(Open(slot=slot, size=size, seed=0, intrinsics=lens, preset=runtime.spec.preset), None)
    for _ in range(40):
        stream, moves = chance.choice(runtime.streams), motions(*chance.choices("wjl", k=3))
        (table, rows), _ = runtime.camera.update(stream, moves)
        for motion, own_rows in zip(moves, rows.chunk(3), strict=True):
            tokens = dit.embed_camera(ray_tokens(torch.tensor(motion).view(4, 4), stream.directions))
            expected = torch.stack([torch.stack(block.camera(tokens)) for block in dit.blocks])
            assert torch.equal(table[:, :, own_rows], expected)
