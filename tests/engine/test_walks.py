"""A walk's stream, however it is broken off and taken up again, equals the unbroken one."""

from contextlib import closing

import numpy as np
import pytest

import worldreel
from tests.harness import IMAGE, MODEL, QUICK
from worldreel.engine.inputs import walk as walks
from worldreel.engine.inputs.walk_file import load_walk
from worldreel.engine.ledger.store import Ledger

START = {"prompt": "a lake", "image": IMAGE, "size": "32x16", "seed": 3}
# The golden model restores from its 2 sink chunks and its last 14, so a restore at CUT skips some.
CUT, END = 19, 22
PROMPTS = {4: "the old castle", 16: "a desert at night", 20: "a lake in snow"}
KEYS = ["w", "wl", "i", "", "dk", "j"]


def play(stream, chunks):
    made = []
    for chunk in chunks:
        if chunk in PROMPTS:
            stream.set_prompt(PROMPTS[chunk])
        made.append(stream.step([KEYS[(chunk + frame) % len(KEYS)] for frame in (0, 0, chunk)]))
        assert made[-1].index == chunk
    return made


def frames_of(chunks):
    return np.concatenate([chunk.frames for chunk in chunks])


def assert_same(chunks, unbroken):
    expected = [unbroken[chunk.index] for chunk in chunks]
    assert np.array_equal(frames_of(chunks), frames_of(expected))
    assert np.array_equal([chunk.poses for chunk in chunks], [chunk.poses for chunk in expected])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("walks")


@pytest.fixture(scope="module")
def engine(folder):
    with worldreel.Engine(MODEL, device="cpu", data_dir=folder, max_streams=2) as engine:
        yield engine


@pytest.fixture(scope="module")
def unbroken(engine, folder):
    with engine.stream(**START) as stream:
        chunks = play(stream, range(CUT))
        stream.save(folder / "cut.walk")
        stream.save(folder / "small.walk", latents=False)
        chunks += play(stream, range(CUT, END))
        stream.save(folder / "whole.walk")
    return chunks


@pytest.mark.parametrize("file, at", [("cut", None), ("whole", CUT), ("whole", 1), ("small", 3)])
def test_a_continued_or_rewound_stream(engine, folder, unbroken, file, at):
    engine.generate(**START | {"seed": 9, "frames": 9})  # so that the slot holds another world
    first = CUT if at is None else at
    with engine.stream(walk=folder / f"{file}.walk", at=at) as stream:
        chunks = play(stream, range(first, first + 3))
    assert_same(chunks, unbroken)
    restore = chunks[0].ledger["restore"]
    assert (restore["committed"], restore["decoded"]) == (min(first, 2 + 7), min(first, 14))
    assert restore["denoised"] == (first if file == "small" else 0) and chunks[1].ledger["restore"] is None


def test_forks_go_their_own_ways_in_a_free_slot_or_parked(engine, folder, unbroken):
    with engine.stream(walk=folder / "whole.walk", at=CUT - 1) as stream:
        play(stream, [CUT - 1])
        with stream.fork() as copied, stream.fork() as parked:
            assert not np.array_equal(stream.step("s").frames, unbroken[CUT].frames)
            for fork in (copied, parked):
                assert_same(chunks := play(fork, range(CUT, END)), unbroken)
                assert chunks[0].ledger["restore"] is None


def test_a_clip_replays_a_walk_and_extends_it_without_denoising_it_again(engine, folder, unbroken):
    frames = engine.generate(walk=folder / "cut.walk", actions=[KEYS[(CUT + n) % len(KEYS)] for n in (0, 0, CUT)])
    assert np.array_equal(frames, frames_of(unbroken[: CUT + 1]))
    run_id = engine.ledger()["run"]["id"]
    with closing(Ledger(folder)) as ledger:
        rows = ledger.run_rows(run_id)[-CUT - 1 :]
    assert [row["recalled"] for row in rows] == [True] * CUT + [False]
    assert np.array_equal(engine.generate(walk=folder / "small.walk", at=5), frames_of(unbroken[:5]))


@pytest.mark.slow
def test_a_walk_opens_on_another_rank_count(folder, unbroken):
    with (
        worldreel.Engine(MODEL, device="cpu", data_dir=folder, ranks=2) as engine,
        engine.stream(walk=folder / "cut.walk") as stream,
    ):
        chunks = play(stream, [CUT])
        engine.generate(**START, frames=1)  # which takes the only slot, so that both ranks park their shares
        chunks += play(stream, range(CUT + 1, END))
    assert chunks[1].ledger["restore"] is None
    frames = frames_of(chunks)
    assert np.abs(frames.astype(int) - frames_of(unbroken[CUT:])).max() <= 1


def test_a_walk_at_its_bounds_still_goes_on(engine, folder, unbroken, monkeypatch):
    monkeypatch.setattr(walks, "MAX_STATE_BYTES", 1)
    assert sorted(load_walk(folder / "whole.walk").states) == [0, 1, *range(END - 14, END)]
    with engine.stream(walk=folder / "whole.walk", at=9) as stream:  # before the kept latents begin, so it replays
        assert_same(chunks := play(stream, [9]), unbroken)
    assert chunks[0].ledger["restore"]["denoised"] == 6

    monkeypatch.setattr(walks, "MAX_INPUT_BYTES", 1)
    with engine.stream(walk=folder / "cut.walk") as stream:
        assert_same(play(stream, [CUT]), unbroken)
        stream.save(folder / "forgetful.walk")
    monkeypatch.undo()
    assert sorted(load_walk(folder / "forgetful.walk").inputs) == [0, 1, *range(CUT + 1 - 14, CUT + 1)]
    with engine.stream(walk=folder / "forgetful.walk") as stream:
        assert_same(play(stream, [CUT + 1]), unbroken)
    with pytest.raises(worldreel.InputError, match="no longer has the chunks before 10"):
        engine.stream(walk=folder / "forgetful.walk", at=10)
    with pytest.raises(worldreel.InputError, match="forgotten its middle"):
        engine.generate(walk=folder / "forgetful.walk")


def test_keys_amounts_and_motions_say_the_same(engine):
    forward = np.eye(4)
    forward[2, 3] = 1
    chunks = []
    for action in ("w", ["w"] * 3, [1, 0, 0, 0], np.tile([1, 0, 0, 0], (3, 1)), [forward] * 3):
        with engine.stream(**START) as stream:
            chunks.append(stream.step(action))
    assert all(np.abs(chunk.frames.astype(int) - chunks[0].frames).max() <= 1 for chunk in chunks)
    assert all(np.allclose(chunk.poses[:, 2, 3], [0, 0.05, 0.1], atol=1e-6) for chunk in chunks)
    assert chunks[0].ledger["flops"]["nominal"]["dit"] > 0 and chunks[0].ledger["cache_write_ms"] > 0


@pytest.mark.parametrize(
    "action", ["x", ["w"], [1, 0], [99, 0, 0, 0], [np.nan] * 4, np.ones((3, 4, 4)), None, [{}], [[1], 2]], ids=repr
)
def test_a_bad_action_is_refused(engine, action):
    with pytest.raises(worldreel.InputError, match=r"^action: "):
        engine.stream(**START).step(action)


@pytest.mark.parametrize(
    "given, field",
    [({"image": IMAGE}, "image"), ({"size": "32x32"}, "size"), ({"sink": 3}, "sink")]
    + [({"at": at}, "at") for at in (-1, CUT + 1)]
    + [({"prompt": "anew"}, "prompt"), ({"seed": 4}, "seed")],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_walk_keeps_its_start(engine, folder, unbroken, given, field):
    with pytest.raises(worldreel.InputError) as refused:
        engine.generate(walk=folder / "cut.walk", **given)
    assert refused.value.field == field


def test_a_walk_of_another_model_or_too_large_for_a_slot_is_refused(folder, unbroken):
    for model, options, cause in [("demo", {}, "another model"), (MODEL, {"window": 12}, "--window 18")]:
        with worldreel.Engine(model, data_dir=folder, **options) as other, pytest.raises(ValueError, match=cause):
            other.stream(walk=folder / "cut.walk")


def test_seeds_do_not_repeat_every_2_to_the_32(engine):
    clips = [engine.generate(**START | {"seed": seed, "frames": 1}) for seed in (3, 3 + 2**32, 3 + 2**32)]
    assert not np.array_equal(clips[0], clips[1]) and np.array_equal(clips[1], clips[2])


def test_a_closed_engine_says_so(folder):
    engine = worldreel.Engine(QUICK, data_dir=folder)
    engine.close()
    with pytest.raises(worldreel.GenerationError, match="closed"):
        engine.generate(**START)
