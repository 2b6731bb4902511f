"""The .walk file: what ordinary tools see in it, and what is made of a bad one."""

import io
import json
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.fuzzing import altered, capped, damaged
from worldreel.engine.errors import InputError
from worldreel.engine.inputs import walk_file
from worldreel.engine.inputs.action import action_move, read_action
from worldreel.engine.inputs.camera import Rig
from worldreel.engine.inputs.walk_file import load_walk, read_walk, write_walk

FILE = Path(__file__).parents[2] / "data/format-1.walk"  # 4 chunks of tests/quick at 16x16, with a change of prompt
GOOD = FILE.read_bytes()
with zipfile.ZipFile(FILE) as archive:
    MEMBERS = {name: archive.read(name) for name in archive.namelist()}


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def packed(changes):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in (MEMBERS | changes).items():
            if data is not None:
                archive.writestr(name, data)
    return file.getvalue()


def header(**changes):
    return {"walk.json": json.dumps(json.loads(MEMBERS["walk.json"]) | changes)}


def preset(**changes):
    return header(preset=json.loads(MEMBERS["walk.json"])["preset"] | changes)


def array(name, change):
    return {f"{name}.npy": npy(change(np.load(io.BytesIO(MEMBERS[f"{name}.npy"]))))}


def seeds(rows):
    return header(version=2) | {"seeds.npy": npy(np.array(rows))}


def test_numpy_and_json_read_it_and_it_is_written_again_the_same():
    arrays, walk = np.load(FILE), load_walk(FILE)
    assert arrays["latents"].shape == (4, 16, 3, 2, 2) and arrays["motions"].shape == (4, 3, 4, 4)
    prompts = json.loads(arrays["walk.json"])["prompts"]
    assert [prompts[number]["text"] for number in arrays["prompts"]] == ["a lake"] * 2 + ["a desert"] * 2
    assert (walk.chunks, walk.frames, walk.prompt.text) == (4, 45, "a desert")
    write_walk(again := io.BytesIO(), walk)
    with zipfile.ZipFile(again) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == MEMBERS


BAD = {
    "not a walk file": b"hello",
    "damaged": GOOD[: len(GOOD) // 2],
    "CRC": GOOD[:-900] + bytes([GOOD[-900] ^ 1]) + GOOD[-899:],
    "not a walk$": packed({"walk.json": None}),
    "later Worldreel": packed(header(version=3, preset="anything")),
    "motions": packed({"motions.npy": None}),
    "latents: a value is NaN": packed(array("latents", lambda x: x * np.nan)),
    "latents: .* beyond 10000": packed(array("latents", lambda x: x * 1e30)),
    "image: .* beyond 2": packed(array("image", lambda x: x * 255)),
    r"poses: .* beyond 1e\+12": packed(array("poses", lambda x: x * 0 + 1e308)),
    "poses: each must be a rotation": packed(array("poses", lambda x: x * 0)),
    "motions: each must be a rotation": packed(array("motions", lambda x: x * [-1, 1, 1, 1])),
    "intrinsics.0": packed(header(intrinsics=[1e-300, 500, 8, 8])),
    "restore_depth": packed(header(restore_depth=2**40)),
    "noise level outside": packed(preset(sigmas=[1e308] * 4)),
    "shift: must be at least": packed(preset(shift=1e-20)),
    "at most 64 steps": packed(preset(sigmas=[None] * 1000)),
    "more strings, arrays and objects": packed({"walk.json": b"[" + b"[[[[0]]]]," * 90_000 + b"0]"}),
    "more values": packed({"walk.json": b"[" + b"0," * 2**21 + b"0]"}),
    "longer than a prompt": packed(header(note="\n" * 100_000)),
    "too many members": packed({f"{number:01000}": b"" for number in range(300)}),
    "noise's length": packed({"noise.npy": MEMBERS["noise.npy"][:-4]}),
    "latents's shape": packed(array("latents", lambda x: x[:, :8])),
    "poses's shape": packed(array("poses", lambda x: x.astype(object))),
    "bad chunks": packed(array("chunks", lambda x: x[::-1])),
    "bad numbering": packed(array("prompts", lambda x: x + 5)),
    "seeds' shape": packed(seeds([1, 7])),
    "seeds: none is negative": packed(seeds([[1, -7]])),
    "seeds: .* their chunks rise": packed(seeds([[2, 7], [1, 8]])),
    "bad frames": packed(header(frames=3)),
    "image's shape": packed(header(size="99984x99984")),
    "cannot hold a sink": packed(preset(sink=17)),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_with_the_cause(cause):
    with pytest.raises(InputError, match=f"^walk: .*{cause}"):
        read_walk(io.BytesIO(BAD[cause]))


def test_an_oversized_file_is_refused_packed_or_not(monkeypatch):
    monkeypatch.setattr(walk_file, "MAX_WALK_BYTES", 2**20)
    with pytest.raises(InputError, match="is over the limit of 1 MiB"):
        read_walk(io.BytesIO(GOOD + bytes(2**20)))
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        read_walk(io.BytesIO(packed({"latents.npy": bytes(2**21)})))


def test_a_walk_that_could_not_be_opened_again_is_only_written_without_its_latents(monkeypatch):
    walk = load_walk(FILE)
    monkeypatch.setattr(walk_file, "MAX_WALK_BYTES", walk.nbytes - 1)
    with pytest.raises(InputError, match=r"^latents: .*save it without them"):
        write_walk(io.BytesIO(), walk)
    write_walk(file := io.BytesIO(), walk, latents=False)
    assert read_walk(file).chunks == walk.chunks


def test_a_prompt_s_own_commas_brackets_and_quotes_do_not_count_as_values():
    prompts = [{"text": f'{number}\\",[{{' + "," * 15_000, "ids": [1]} for number in range(80)]
    walk = read_walk(io.BytesIO(packed(header(prompts=prompts))))
    assert walk.origin.prompt.text == prompts[0]["text"]


def test_rounded_motions_do_not_add_up_to_a_pose_that_a_walk_cannot_hold():
    turn = np.array([[0.9945, 0, 0.1045, 0], [0, 1, 0, 0], [-0.1045, 0, 0.9945, 1], [0, 0, 0, 1]])
    move, rig = action_move(read_action([turn], 1), chunk=1), Rig()
    for _ in range(500):
        move.step(rig, 0)
    assert np.linalg.det(rig.pose) == pytest.approx(1, abs=0.002)


def with_odd_number(rng):
    def change(values):
        values = values.copy()
        odd = [0, -1, 2**62] if values.dtype.kind in "iu" else [0, -1, 1e12, 1e-40, 1e38, np.inf, np.nan]
        values.flat[rng.randrange(values.size)] = np.array(rng.choice(odd)).astype(values.dtype)
        return values

    return array(rng.choice([name.removesuffix(".npy") for name in MEMBERS if name != "walk.json"]), change)


@pytest.mark.filterwarnings("ignore", "error::RuntimeWarning")
@pytest.mark.parametrize("rounds", [40, pytest.param(500, marks=pytest.mark.long)])
def test_damage_gives_a_usable_walk_or_an_input_error_within_the_caps(rounds):
    rng, outcomes = random.Random(rounds), set()
    for _ in range(rounds):
        name = rng.choice(list(MEMBERS))
        files = [
            damaged(GOOD, rng),
            damaged(GOOD[::-1], rng, within=600)[::-1],  # the zip's directory
            packed({name: damaged(MEMBERS[name], rng)}),
            packed({"walk.json": json.dumps(altered(json.loads(MEMBERS["walk.json"]), rng))}),
            packed(with_odd_number(rng)),
            packed(seeds([]) | {"seeds.npy": damaged(npy(np.array([[1, 7], [4, 8]])), rng)}),
        ]
        for file in files:
            with capped():
                try:
                    walk = read_walk(io.BytesIO(file))
                except InputError as error:
                    outcomes.add(error.field)
                    continue
            outcomes.add("read")
            rig = Rig()
            rig.move_to(walk.pose)
            assert np.isfinite(np.float32(rig.press("wl"))).all()
            write_walk(again := io.BytesIO(), walk)
            assert read_walk(again).chunks == walk.chunks
    assert outcomes == {"read", "walk"}
