"""The .walk file: what ordinary tools see in it, and what is made of a bad one."""

import io
import json
import random
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from worldreel.engine.errors import InputError
from worldreel.engine.inputs import walk_file
from worldreel.engine.inputs.walk_file import load_walk, read_walk, write_walk

FILE = Path(__file__).parents[2] / "data/format-1.walk"  # 4 chunks of tests/quick at 16x16, with a change of prompt
GOOD = FILE.read_bytes()
with zipfile.ZipFile(FILE) as archive:
    MEMBERS = {name: archive.read(name) for name in archive.namelist()}


def packed(changes):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in (MEMBERS | changes).items():
            if data is not None:
                archive.writestr(name, data)
    return file.getvalue()


def header(**changes):
    return {"walk.json": json.dumps(json.loads(MEMBERS["walk.json"]) | changes)}


def array(name, change):
    np.save(file := io.BytesIO(), change(np.load(io.BytesIO(MEMBERS[f"{name}.npy"]))))
    return {f"{name}.npy": file.getvalue()}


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
    "later Worldreel": packed(header(version=2, preset="anything")),
    "motions": packed({"motions.npy": None}),
    "bad latents$": packed(array("latents", lambda x: x * np.nan)),
    "latents's shape": packed(array("latents", lambda x: x[:, :8])),
    "poses's shape": packed(array("poses", lambda x: x.astype(object))),
    "bad chunks": packed(array("chunks", lambda x: x[::-1])),
    "bad numbering": packed(array("prompts", lambda x: x + 5)),
    "bad frames": packed(header(frames=3)),
    "image's shape": packed(header(size="99984x99984")),
    "cannot hold a sink": packed(header(preset=json.loads(MEMBERS["walk.json"])["preset"] | {"sink": 17})),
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


def scrambled(rng, data, within=None):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(min(len(data), within or len(data)) or 1)
        data[at : at + rng.choice([0, 1, 1, 4])] = rng.choice([rng.randbytes(1), b"9999999", b"\xff" * 4, b"-", b""])
    return bytes(data)


def odd_header(rng):
    whole = json.loads(MEMBERS["walk.json"])
    place = rng.choice([whole, whole["preset"], whole["prompts"][0]])
    place[rng.choice(list(place))] = rng.choice([None, -1, 0, 1, 2**31, 10**30, 1e308, "", "16x16", [], [0] * 600, {}])
    return {"walk.json": json.dumps(whole)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [300, pytest.param(6000, marks=pytest.mark.slow)])
def test_no_mutation_crashes_the_reader_or_takes_memory(count):
    rng, outcomes = random.Random(count), set()
    tracemalloc.start()
    try:
        for _ in range(count):
            name = rng.choice(list(MEMBERS))
            ways = [
                lambda: scrambled(rng, GOOD),
                lambda: scrambled(rng, GOOD[::-1], 600)[::-1],  # the zip's directory
                lambda name=name: packed({name: scrambled(rng, MEMBERS[name], rng.choice([128, None]))}),
                lambda: packed(odd_header(rng)),
            ]
            try:
                write_walk(io.BytesIO(), read_walk(io.BytesIO(rng.choice(ways)())))
                outcomes.add("read")
            except InputError as error:
                outcomes.add(error.field)
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()
    assert outcomes == {"read", "walk"}
