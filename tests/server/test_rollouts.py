"""New seeds, replays and latents through a server and its `Client`."""

import json
from dataclasses import replace
from importlib import metadata
from urllib.parse import urlsplit

import numpy as np
import pytest

import worldreel
from tests.harness import IMAGE, QUICK, Server
from worldreel.engine.inputs.walk_file import load_walk, save_walk

START = {"prompt": "a lake", "image": IMAGE, "size": "16x16", "seed": 3}


def frames_of(chunks):
    return np.concatenate([chunk.frames for chunk in chunks])


@pytest.fixture(scope="module")
def client(plain):
    with worldreel.Client(plain.url) as client:
        yield client


def play(client, walk):
    """It changes its seed at chunk 1, and its prompt at chunk 2."""
    with client.stream(**START) as stream:
        chunks = [stream.step("w")]
        with stream.fork(seed=7) as fork:
            chunks.append(fork.step("l"))
            fork.set_prompt("night")
            chunks.append(fork.step("a"))
            fork.save(walk)
    return chunks


@pytest.fixture(scope="module")
def played(client, tmp_path_factory):
    walk = tmp_path_factory.mktemp("played") / "played.walk"
    return walk, play(client, walk)


def test_forks_with_two_seeds_differ_and_with_one_seed_agree(client, played):
    with client.stream(**START) as stream:
        stream.step("w")
        for seed, is_same in [(7, True), (8, False), (None, False)]:
            with stream.fork(seed) as fork:
                assert np.array_equal(fork.step("l").frames, played[1][1].frames) == is_same
                assert fork.seed == (seed or 3)


def test_a_chunk_has_its_latents(played):
    walk, chunks = played
    assert np.array_equal([chunk.latents for chunk in chunks], np.load(walk)["latents"])


def test_a_replay_equals_the_original_as_a_stream_and_as_a_clip(client, plain, played, tmp_path):
    walk, chunks = played
    with client.stream(replay=walk) as stream:
        assert np.array_equal(frames_of(list(stream)), frames_of(chunks))
        stream.save(tmp_path / "again.walk")
    assert (tmp_path / "again.walk").read_bytes() == walk.read_bytes()

    job = plain.finished_job(plain.http.post("/v1/videos", files={"replay": walk.read_bytes()}).json()["id"])
    assert plain.http.get(f"/v1/sessions/{job['id']}/walk").content == walk.read_bytes()


def test_another_models_walk_can_be_replayed_but_not_continued(client, played, tmp_path):
    foreign = load_walk(played[0])
    foreign.origin = replace(foreign.origin, fingerprint="of other weights")
    save_walk(walk := tmp_path / "foreign.walk", foreign)
    with pytest.raises(worldreel.InputError, match="another model"):
        client.clip(walk=walk)
    assert client.clip(replay=walk, at=1).num_frames == 9


def test_a_clip_names_what_made_it(plain):
    job = plain.finished_job(
        plain.post_clip(size="16x16", num_frames=5, actions="w,l", num_inference_steps=2).json()["id"]
    )
    (model,) = plain.http.get("/v1/models").json()["data"]
    made_by = job["provenance"]
    assert (job["actions"], made_by["model"], made_by["fingerprint"]) == ("w,l", model["id"], model["fingerprint"])
    assert (made_by["preset"]["steps"], made_by["precision"], made_by["decoder"]["name"]) == (2, "exact", "full")
    assert made_by["worldreel_version"] == metadata.version("worldreel")
    reply = plain.post_clip("/v1/videos/sync", size="16x16", num_frames=1, num_inference_steps=2)
    assert json.loads(reply.headers["X-Provenance"]) == made_by


@pytest.mark.parametrize("fields", [{"group": "a"}, {"repeat_last_chunk": True}], ids=repr)
def test_a_field_that_would_do_nothing_is_refused(plain, fields):
    with plain.stream(**fields) as viewer:
        assert [viewer.receive()["param"]] == list(fields)


@pytest.mark.slow
def test_a_fork_that_waits_for_a_slot_passes_its_seed_on(played, tmp_path):
    walk, chunks = played
    with (
        Server(tmp_path / "data", model=QUICK, max_streams=1) as server,
        worldreel.Client(server.url) as client,
        client.stream(walk=walk, at=1, seed=3) as source,
        source.fork(seed=7) as waiting,
        waiting.fork() as fork,
    ):
        waiting.save(tmp_path / "waiting.walk")
        assert np.array_equal(fork.step("l").frames, chunks[1].frames)
    assert load_walk(tmp_path / "waiting.walk").seeds == {1: 7}


@pytest.mark.slow
def test_a_seed_and_a_replay_survive_the_loss_of_their_server(played, tmp_path):
    walk, chunks = played
    with Server(tmp_path / "data", model=QUICK, max_streams=3) as first, worldreel.Client(first.url) as client:
        with client.stream(walk=walk, at=1, seed=3) as source:
            fork = source.fork(seed=7)  # its seed has made no chunk yet
        replay = client.stream(replay=walk)
        replayed = [next(replay)]
        first.close()
        with Server(first.folder, wait=False, port=urlsplit(first.url).port, model=QUICK, max_streams=3), fork, replay:
            assert np.array_equal(fork.step("l").frames, chunks[1].frames)
            assert np.array_equal(frames_of([*replayed, *replay]), frames_of(chunks))
