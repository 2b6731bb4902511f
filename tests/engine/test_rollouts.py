"""Many futures from one state, states that wait in host memory, and replays, for both model families."""

import logging
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import worldreel
from tests import abot
from tests.harness import IMAGE, QUICK, WORLDREEL
from worldreel.engine.inputs.walk_file import load_walk

KEYS = ["w", "wl", "i", "", "dk"]
GREY = np.full((32, 32, 3), 200, np.uint8)


@pytest.fixture(scope="module", params=["lingbot", pytest.param("abot", marks=pytest.mark.slow)])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def engine(family, quick_engine, request, tmp_path_factory):
    """LingBot's has one slot, and ABot-World's two, so that states also move from one slot to another."""
    if family == "lingbot":
        yield quick_engine
        return
    options = {"device": "cpu", "decoder": "tiny", "max_streams": 2, "data_dir": tmp_path_factory.mktemp("abot")}
    with worldreel.Engine(request.getfixturevalue("abot_models")[96], **options) as engine:
        yield engine


@pytest.fixture(scope="module")
def start(family):
    if family == "lingbot":
        return {"prompt": "a lake", "image": IMAGE, "size": "16x16", "seed": 3}
    return {"prompt": "a lake", "image": abot.IMAGE, "size": "64x32", "seed": 3, "references": abot.VIEWS}


def play(stream, chunks):
    made = []
    for chunk in chunks:
        if chunk in (1, 5):
            stream.set_prompt(f"the castle on day {chunk}")
        made.append(stream.step([KEYS[(chunk + frame) % len(KEYS)] for frame in (0, 0, chunk)]))
    return made


def frames_of(chunks):
    return np.concatenate([chunk.frames for chunk in chunks])


def same(chunks, others):
    return np.array_equal(frames_of(chunks), frames_of(others))


@pytest.fixture(scope="module")
def played(engine, start, tmp_path_factory):
    """A walk that changes its prompt at chunks 1 and 5 and its seed at chunk 3, and its chunks."""
    file = tmp_path_factory.mktemp("played") / "played.walk"
    with engine.stream(**start) as stream:
        chunks = play(stream, range(3))
        with stream.fork(seed=7) as fork:
            chunks += play(fork, range(3, 7))
            fork.save(file)
    return file, chunks


def test_forks_with_two_seeds_differ_and_with_one_seed_agree(engine, start, played):
    with engine.stream(**start) as stream, ExitStack() as forks:
        play(stream, range(3))
        seven, eight, same_seed, no_seed = (forks.enter_context(stream.fork(seed)) for seed in (7, 8, 3, None))
        of_seven = forks.enter_context(seven.fork())
        assert [fork.seed for fork in (seven, eight, same_seed, no_seed, of_seven)] == [7, 8, 3, 3, 7]
        own, *futures = (play(each, [3, 4]) for each in (stream, seven, of_seven, eight, same_seed, no_seed))
        with pytest.raises(worldreel.InputError, match=r"^seed: must be between"):
            stream.fork(seed=-1)
    assert [same(future, played[1][3:5]) for future in futures] == [True, True, False, False, False]
    assert [same(future, own) for future in futures] == [False, False, False, True, True]


def test_a_walk_keeps_its_seeds_with_or_without_latents(engine, played, tmp_path):
    file, chunks = played
    assert np.load(file)["seeds"].tolist() == [[3, 7]]
    with engine.stream(walk=file) as stream:
        stream.save(tmp_path / "small.walk", latents=False)
    assert np.array_equal(engine.generate(walk=tmp_path / "small.walk"), frames_of(chunks))
    for at, seed, is_same in [(3, None, True), (3, 7, True), (4, 7, True), (3, 3, False), (4, 8, False)]:
        with engine.stream(walk=file, at=at, seed=seed) as stream:
            assert same(play(stream, [at]), chunks[at : at + 1]) == is_same
    with engine.stream(walk=file, at=2) as rewound:  # it forgets the seed that came later
        assert not same(play(rewound, [2, 3])[1:], chunks[3:4]) and rewound.seed == 3


def test_a_new_seed_before_the_first_chunk_is_a_new_streams(engine, start, played):
    with engine.stream(walk=played[0], at=0, seed=5) as rewound, engine.stream(**start | {"seed": 5}) as new:
        assert same(play(rewound, [0]), play(new, [0]))


def test_a_chunk_has_its_latents(engine, played):
    file, chunks = played
    assert np.array_equal([chunk.latents for chunk in chunks], np.load(file)["latents"])
    assert chunks[0].latents.shape == load_walk(file).origin.latent_shape and not chunks[0].latents.flags.writeable


def take_turns(engine, start, count, chunks):
    """Each stream's chunks. The streams differ in seed, and the last also in its prompt and window."""
    with ExitStack() as stack:
        starts = [start | {"seed": seed} for seed in range(count - 1)] + [start | {"prompt": "fog", "window": 9}]
        streams = [stack.enter_context(engine.stream(**each)) for each in starts]
        rounds = [[play(stream, [chunk])[0] for stream in streams] for chunk in range(chunks)]
    return list(zip(*rounds, strict=True))


def restores(streams):
    return sum(chunk.ledger["restore"] is not None for chunks in streams for chunk in chunks)


def test_streams_beyond_the_slots_go_on_from_host_memory(engine, start):
    streams = take_turns(engine, start, 4, 7)
    assert restores(streams) == 0
    for chunks, options in [(streams[0], {"seed": 0}), (streams[-1], {"prompt": "fog", "window": 9})]:
        with engine.stream(**start | options) as alone:
            assert same(chunks, play(alone, range(7)))


def test_a_fork_without_a_slot_keeps_its_state_while_its_source_goes_on(engine, start, played):
    with engine.stream(**start) as other, engine.stream(**start) as source:
        next(other), play(source, range(3))
        with source.fork() as waiting:
            play(source, [3, 4])
            for _ in range(2):
                with waiting.fork(seed=7) as fork:
                    assert same(chunks := play(fork, [3]), played[1][3:4]) and restores([chunks]) == 0


@pytest.mark.slow
def test_only_the_streams_beyond_the_budget_are_restored(tmp_path, caplog):
    options = {"model": QUICK, "device": "cpu", "data_dir": tmp_path}
    start = {"prompt": "a lake", "image": IMAGE, "size": "16x16", "seed": 9, "steps": 1}
    with worldreel.Engine(**options, park_memory_gb=1e-9) as cramped, caplog.at_level(logging.WARNING):
        restored = take_turns(cramped, start, 6, 4)
    (warning,) = (record for record in caplog.records if "--park-memory-gb" in record.message)
    assert restores(restored) == 6 * 3

    state_gb = warning.args[1]
    with worldreel.Engine(**options, park_memory_gb=4.5 * state_gb) as roomier:
        streams = take_turns(roomier, start, 6, 4)
    assert 3 <= restores(streams) <= 9  # of 18 turns. Always dropping the oldest state would make each a restore
    assert all(map(same, streams, restored))


def test_a_replay_with_unchanged_options_equals_the_original(engine, played, tmp_path):
    file, chunks = played
    with engine.stream(replay=file) as stream:
        again = list(stream)
        stream.save(tmp_path / "again.walk")
    assert same(again, chunks) and not any(chunk.ledger["recalled"] for chunk in again)
    assert (tmp_path / "again.walk").read_bytes() == file.read_bytes()
    assert np.array_equal(engine.generate(replay=file, at=4), frames_of(chunks[:4]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"steps": 2}, {"seed": 4}, {"prompt": "fog"}, {"chunk_frames": 2}, {"size": "32x32"}, {"image": GREY}],
    ids=lambda options: next(iter(options)),
)
def test_a_replay_takes_the_options_given_now_and_keeps_the_moves(engine, played, tmp_path, options):
    file, chunks = played
    with engine.stream(replay=file, **options) as stream:
        frames = frames_of(list(stream))
        stream.save(tmp_path / "other.walk")
    assert len(frames) == len(frames_of(chunks)) and not np.array_equal(frames, frames_of(chunks))
    old, new = load_walk(file), load_walk(tmp_path / "other.walk")
    old_moves, new_moves = (np.concatenate([inputs.motions for inputs in each.inputs.values()]) for each in (old, new))
    assert np.array_equal(new_moves[:21], old_moves)
    assert new.seeds == ({} if "seed" in options else {5 if "chunk_frames" in options else 3: 7})
    assert new.prompt.text == options.get("prompt", "the castle on day 5")
    assert new.origin.intrinsics.fx / new.origin.size.width == old.origin.intrinsics.fx / old.origin.size.width


def test_a_replay_says_when_the_engines_preset_is_not_the_walks(engine, start, tmp_path):
    with engine.stream(**start, steps=2) as stream:
        next(stream), stream.save(tmp_path / "two.walk")
    with pytest.warns(UserWarning, match="made with steps 2, and is replayed with 4"):
        engine.stream(replay=tmp_path / "two.walk").close()


@pytest.mark.parametrize("options", [{"actions": "w"}, {"fit": "pad"}, {"at": 8}], ids=repr)
def test_a_replay_refuses_what_it_cannot_honour(engine, played, options):
    with pytest.raises(worldreel.InputError) as refused:
        engine.stream(replay=played[0], **options)
    assert [refused.value.field] == list(options)


@pytest.mark.slow
def test_another_model_replays_a_walk_if_it_takes_the_same_input(played, tmp_path):
    file, chunks = played
    with worldreel.Engine("demo", device="cpu", data_dir=tmp_path) as demo:
        if load_walk(file).origin.keys_only:
            with pytest.raises(worldreel.InputError, match=r"^replay: holds keys, which demo does not take"):
                demo.generate(replay=file)
        else:
            with pytest.warns(UserWarning):  # the demo has a size and a preset of its own
                assert demo.generate(replay=file).shape == frames_of(chunks).shape


@pytest.mark.slow
def test_the_example_shows_two_settings_side_by_side(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # for the default data folder
    monkeypatch.chdir(tmp_path)
    made = [*WORLDREEL, "generate", "--actions=w*6", "--steps=1", "--save-walk=x.walk", "--out=x.npy"]
    subprocess.run(made, check=True)
    example = Path(__file__).parents[2] / "examples/replay_side_by_side.py"
    subprocess.run([sys.executable, example, "x.walk", '--left={"steps": 1}', "--out=both.npy"], check=True)
    left, right, difference = np.split(np.load("both.npy").astype(int), 3, axis=2)
    assert np.array_equal(left, np.load("x.npy")) and np.array_equal(difference, np.abs(left - right))
    levels = np.loadtxt("both.csv", delimiter=",", skiprows=1)[:, 1]
    assert np.allclose(levels, difference.mean(axis=(1, 2, 3)), atol=1e-3) and levels.max() > 0
