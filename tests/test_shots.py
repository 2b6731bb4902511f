"""Shots on real ranks: they move as they were asked to, and are the same through every interface."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import worldreel
from tests import cameras
from tests.cameras import COLMAP, LENS, POSES
from tests.harness import GOLDEN, IMAGE, IMAGE_URL
from tests.in_process import levels
from training import flow
from worldreel.cli import app
from worldreel.engine.inputs.camera import rigid

SHOT = {"prompt": "a lake", "image": IMAGE, "size": "32x32", "seed": 1}


@pytest.fixture(scope="module")
def engine(quick_engine):
    return quick_engine


@pytest.fixture(scope="module")
def server(quick_server):
    root = shutil.copytree(COLMAP, quick_server.file_root, dirs_exist_ok=True)
    (root / "leak").mkdir()
    shutil.copy(root / "colmap-text/images.txt", root / "leak")
    (root / "leak/cameras.txt").symlink_to(COLMAP / "colmap-text/cameras.txt")
    return quick_server


def keys_seen(frames):
    """The amounts of d, w and l whose optical flow together is nearest to the frames'."""
    seen, certainty = flow.optical_flow(torch.from_numpy(frames))
    keys = torch.stack([flow.expected_flow(key, 0.0) for key in "dwl"])
    weighted = torch.einsum("ahwi,hwij->ahwj", keys, certainty).flatten(1)
    return torch.linalg.solve(weighted @ keys.flatten(1).T, weighted @ seen.flatten()).numpy()


@pytest.mark.filterwarnings("ignore:demo was trained with one lens", "ignore:the camera input covers")
@pytest.mark.slow
def test_the_guides_shots_move_as_asked_on_the_demo(tmp_path):
    straight = rigid(np.tile(np.eye(3), (21, 1, 1)), np.outer(range(21), [0, 0, 1]))
    shots = {
        "dolly": ({"actions": "w*3s"}, [0, 1, 0]),
        "slow dolly": ({"actions": "w:0.5*3s"}, [0, 0.5, 0]),
        "slow pan": ({"actions": "l:0.3*3s"}, [0, 0, 0.3]),
        "orbit": ({"actions": "d+j*3s"}, [1, 0, -1]),
        "path": ({"trajectory": {"poses": straight, "intrinsics": [500, 500, 416, 240]}, "speed": 0.75}, [0, 0.75, 0]),
    }
    with worldreel.Engine(device="cpu", data_dir=tmp_path) as demo:
        for name, (shot, asked) in shots.items():
            seen = keys_seen(demo.generate(seed=1, frames=21, **shot))
            print(name, "right, forward, turn:", seen.round(2))
            np.testing.assert_allclose(seen, asked, atol=0.12, err_msg=name)


def test_one_path_in_every_format_gives_the_frames_of_its_npy_form(engine, tmp_path, caplog):
    saved = cameras.save_all(tmp_path)
    with_lens, without = (engine.generate(**SHOT, trajectory=path) for path in (saved.pop("npy"), POSES))
    assert levels(with_lens, without) > 5
    for kind, file in saved.items():
        with caplog.at_level(logging.WARNING, "worldreel"):
            frames = engine.generate(**SHOT, trajectory=file)
        assert levels(frames, without if kind == "TUM" else with_lens) <= 1, kind
        assert "trajectory: read as" in caplog.messages.pop()


def test_a_longer_path_at_a_fixed_scale_and_a_timed_prompt_leave_earlier_frames_alone(engine):
    path = rigid(np.tile(np.eye(3), (33, 1, 1)), np.outer(np.arange(33) ** 2, [0, 0, 0.01]))
    short, long = (engine.generate(**SHOT, trajectory=poses, scale=1) for poses in (path[:21], path))
    np.testing.assert_array_equal(short, long[:21])
    assert levels(engine.generate(**SHOT, trajectory=path[:21]), engine.generate(**SHOT, trajectory=path)[:21]) > 1

    timed = engine.generate(**SHOT, trajectory=path, scale=1, prompts={1: "night"})
    assert list(timed.prompts) == [{"prompt": "night", "seconds": 1, "frame": 21}]
    np.testing.assert_array_equal(timed[:21], long[:21])
    assert levels(timed[21:22], long[21:22]) > 0


def test_frames_are_an_array_that_saves_and_plays(engine, tmp_path):
    frames = engine.generate(**SHOT, seconds=0.5)
    assert isinstance(frames, np.ndarray) and frames.shape == (8, 32, 32, 3)
    assert (type(frames.max()), type(frames / 2)) == (np.uint8, np.ndarray)
    assert frames._repr_html_().startswith("<video") and frames[0]._repr_html_() is None
    assert "video/webm" in frames[:, :15]._repr_html_()
    frames.save(tmp_path / "f/%02d.png")
    np.testing.assert_array_equal(Image.open(tmp_path / "f/07.png"), frames[7])


def test_every_interface_gives_the_same_shot_and_reports_it(engine, server, tmp_path):
    options = {"speed": 0.5, "scale": 2, "fit": "crop", "seconds": 1}
    shot = SHOT | options | {"trajectory": COLMAP / "colmap-binary", "prompts": {0.5: "night"}}
    reported = [{"prompt": "night", "seconds": 0.5, "frame": 9}]
    with pytest.warns(UserWarning, match="only the first 16"), worldreel.Client(server.url) as client:
        frames, clip = engine.generate(**shot), client.clip(**shot)
        with client.stream(**shot) as stream:
            np.testing.assert_array_equal(np.concatenate([chunk.frames for chunk in stream]), frames)
    assert list(frames.prompts) == list(clip.prompts) == list(stream.prompts) == reported
    frames.save(tmp_path / "engine.mp4")
    assert (tmp_path / "engine.mp4").read_bytes() == clip.mp4 and "<video" in clip._repr_html_()
    clip.save(tmp_path / "clip.gif")
    assert Image.open(tmp_path / "clip.gif").n_frames == 16

    flags = [f"--{name}={value}" for name, value in shot.items() if name not in ("image", "prompts")]
    flags += [f"--image={GOLDEN / 'image.png'}", "--prompt-at=0.5s:night", f"--out={tmp_path / 'url.mp4'}"]
    said = (
        CliRunner().invoke(app, ["generate", "--url", server.url, *flags, f"--save-walk={tmp_path / 'x.walk'}"]).stdout
    )
    assert (tmp_path / "url.mp4").read_bytes() == clip.mp4 and "'night' from frame 9" in said
    np.testing.assert_array_equal(engine.generate(walk=tmp_path / "x.walk"), frames)

    fields = options | {"size": "32x32", "num_frames": None, "prompts": '{"0.5s": "night"}'}
    images, lens = ((COLMAP / f"colmap-binary/{name}.bin").read_bytes() for name in ("images", "cameras"))
    video = server.post_clip(files={"trajectory": images, "intrinsics": lens}, **fields).json()
    assert video["prompts"] == reported and video["camera"].startswith("COLMAP (binary)")
    server.finished_job(video["id"])
    assert server.http.get(f"/v1/videos/{video['id']}/content").content == clip.mp4
    waited = server.post_clip("/v1/videos/sync", trajectory="colmap-binary", **fields)
    assert (waited.content, waited.headers["X-Prompt-Frames"]) == (clip.mp4, "[9]")


def test_poses_as_json_are_the_uploaded_ones(server):
    start = {"prompt": "a lake", "size": "32x32", "seed": 1, "image_reference": {"image_url": IMAGE_URL}}
    poses, lens = POSES[:9].tolist(), LENS.tolist()
    bodies = [{"poses": poses, "intrinsics": lens}, {"trajectory": {"poses": poses, "intrinsics": lens}}]
    replies = [server.http.post("/v1/videos/sync", json=start | body) for body in bodies]
    form = {"size": "32x32", "num_frames": None, "poses": json.dumps(poses)}
    replies += [server.post_clip("/v1/videos/sync", **form, **more) for more in ({"intrinsics": str(lens)}, {})]
    assert [reply.status_code for reply in replies] == [200] * 4
    assert replies[0].content == replies[1].content == replies[2].content != replies[3].content


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"trajectory": "leak"}, "trajectory", "not in the server's file root"),
        ({"trajectory": "[[1, 2]]"}, "trajectory", "camera-to-world matrices"),
        ({"trajectory": "[1", "intrinsics": "lens.npy"}, "intrinsics", "put @ before"),
        ({"intrinsics": "[500, 500, 416, 240]"}, "poses", "give fov"),
        ({"trajectory": "colmap-text", "actions": "w"}, "trajectory", "together with actions"),
        ({"prompts": "9s:night"}, "prompts", "too late"),
    ],
)
def test_a_refusal_over_http_names_its_field(server, fields, param, cause):
    error = server.post_clip(**fields).json()["error"]
    assert error["param"] == param and cause in error["message"] and "/outside" not in error["message"]
