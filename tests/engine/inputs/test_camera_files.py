"""The files that tools write, against the .npy form of the same path."""

import io
import json
import random
import re
import shutil
import struct

import numpy as np
import pytest

from tests import cameras
from tests.cameras import COLMAP, LENS, POSES
from tests.fuzzing import altered, capped, damaged
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import rigid
from worldreel.engine.inputs.trajectory import MAX_CAMERA_BYTES, as_npz, load_trajectory, read_trajectory

IMAGES, CAMERAS = ((COLMAP / f"colmap-text/{name}.txt").read_bytes() for name in ("images", "cameras"))
IMAGES_BIN, CAMERAS_BIN = ((COLMAP / f"colmap-binary/{name}.bin").read_bytes() for name in ("images", "cameras"))
TUM = cameras.tum()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cameras.save_all(tmp_path_factory.mktemp("cameras"))


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def ahead(distances):
    return rigid(np.tile(np.eye(3), (len(distances), 1, 1)), np.outer(distances, [0, 0, 1]))


def as_json(document, **changes):
    return json.dumps({name: value for name, value in (document | changes).items() if value is not None}).encode()


def test_every_format_gives_the_same_path_and_says_what_it_is(saved):
    names = {"nerfstudio": "transforms.json", "Blender": "transforms.json", "npy": ""}
    for kind, file in saved.items():
        path = load_trajectory(file)
        for form in (path, read_trajectory(as_npz(path))):
            assert names.get(kind, kind.split()[0]) in form.source
            assert not form.warnings, kind
            np.testing.assert_allclose(form.per_frame(16), POSES, atol=1e-6, err_msg=kind)
            assert form.intrinsics is None if kind == "TUM" else np.allclose(form.intrinsics, LENS), kind


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TUM.replace("\n", "\r\n\r\n"),
        TUM.replace(" ", ","),
        TUM.replace(" ", ", "),
        TUM.replace(" ", ";"),
        TUM.replace("# timestamp", "# columns: timestamp").replace("qw", "qw of the camera"),
        TUM.replace(" ", "\t").replace("#", ""),
        "\n".join(reversed(TUM.splitlines())),
        TUM + TUM.splitlines()[-1],
        "t,x,y,z,qw,qx,qy,qz\n"
        + "\n".join(",".join(np.array(r.split())[[0, 1, 2, 3, 7, 4, 5, 6]]) for r in TUM.splitlines()[2:]),
        IMAGES.decode().replace("\n\n", "\n").replace("\n", "\r\n"),
        "".join(cameras.line(*pose[:3].flat) for pose in POSES),
    ],
    ids=lambda _: "",
)
def test_text_as_people_save_it(text):
    np.testing.assert_allclose(read_trajectory(text.encode()).per_frame(16), POSES, atol=1e-6)


@pytest.mark.parametrize("recorded_fps", [5, 30, 100])
def test_a_timed_path_keeps_its_pace(recorded_fps):
    seconds = np.arange(2 * recorded_fps + 1) / recorded_fps
    path = read_trajectory(cameras.tum(ahead(seconds), recorded_fps).encode())
    for fps in (16, 24):
        np.testing.assert_allclose(path.per_frame(fps), ahead(np.arange(2 * fps + 1) / fps), atol=2e-4)
    by_fps = read_trajectory(as_json(cameras.camera_path(), fps=recorded_fps, seconds=None))
    assert len(by_fps.per_frame(16)) == 320 // recorded_fps + 1


def test_frames_that_vipe_left_out_are_filled_in():
    path = read_trajectory(npz(data=ahead([0, 1, 5]), inds=[3, 4, 8]))
    np.testing.assert_allclose(path.poses, ahead(range(6)))


def test_a_frames_own_lens_wins_and_blender_alone_gives_an_angle():
    document = cameras.transforms()
    frames = [frame | {"fl_x": 600, "cy": 400} for frame in document["frames"]]
    assert read_trajectory(as_json(document, frames=frames)).intrinsics.tolist() == [300, 450, 416, 200]
    path = read_trajectory(as_json(cameras.blender()))
    assert (path.intrinsics, path.fov) == (None, pytest.approx(77.32, abs=0.01))


def test_a_colmap_project_is_found_and_may_be_large(tmp_path):
    shutil.copytree(COLMAP / "colmap-binary", tmp_path / "sparse/0")
    points = MAX_CAMERA_BYTES // 20
    image = struct.pack("<QI7dI", 1, 1, 1, 0, 0, 0, 0, 0, -2, 7) + b"a.jpg\0" + struct.pack("<Q", points)
    (tmp_path / "sparse/0/images.bin").write_bytes(image + bytes(24 * points))
    np.testing.assert_array_equal(load_trajectory(tmp_path).poses, ahead([2]))
    shutil.copytree(COLMAP / "colmap-binary", tmp_path / "sparse/1")
    with pytest.raises(InputError, match=r"name one file: sparse/0/images\.bin, sparse/1/images\.bin"):
        load_trajectory(tmp_path)


@pytest.mark.parametrize(
    ("poses", "lens", "cause"),
    [
        (IMAGES, CAMERAS.replace(b"OPENCV", b"OPENCV_FISHEYE"), "OPENCV_FISHEYE is not a pinhole"),
        (IMAGES, CAMERAS.replace(b"\n7 ", b"\n8 "), "lacks camera 7"),
        (IMAGES.replace(b" 7 take 1/frame_19.png", b""), None, "line 7 is not COLMAP's"),
        (IMAGES_BIN[:-9], CAMERAS_BIN, "images.bin, or it is cut short"),
        (IMAGES_BIN, CAMERAS_BIN[:-9], "cameras.bin, or it is cut short"),
        (as_json(cameras.transforms(), camera_model="EQUIRECTANGULAR"), None, "only a perspective camera"),
        (as_json(cameras.camera_path(), camera_type="fisheye"), None, "only a perspective camera"),
        (as_json(cameras.transforms(), w=None), None, "add the pictures' width and height as w and h"),
        (as_json(cameras.camera_path(), render_height=None), None, "add render_width and render_height"),
        (as_json(cameras.transforms(), frames=[{}]), None, r"frames\[0\] has no `transform_matrix`"),
        (b"[" + b"[]," * 600_000, None, "1,000,000 values"),
        (b"[" * 100_000, None, "not valid JSON"),
        (TUM.replace(".", ",").encode(), None, "line 3: '1305031102,1753' is not a number"),
        (TUM[:-40].encode(), None, "line 23 has 5 columns"),
        (re.sub(r"(?m)^(\d+)\.\d+", r"\1", TUM).encode(), None, "were the timestamps rounded"),
        (TUM.replace("1305031102.1753", "NaN").encode(), None, "line 3: 'NaN' is not a number"),
        (TUM.replace(" ", ",").replace("1305031102.1753", "about 1").encode(), None, "line 3: 'about' is not"),
        (TUM.replace("1305031102.1753", "#N/A").encode(), None, "line 3: '#N/A' is not a number"),
        (TUM.replace("1305031102.2378", "#REF!").encode(), None, "line 4: '#REF!' is not a number"),
        (b"x 1 0 0 0 0 0 0 1 a.png\n\n2 1 0 0 0 0 0 0 1 b.png", None, "line 1: 'x' is not a number"),
        (b"0.5 0 0 0 9 9 9 9\n", None, "length is not 1 .the file was taken for TUM"),
        (b'[{"matrix": []}]', None, "have neither `transform`"),
        (b'[{"position": [0, 0, 0], "rotation": [0, 0, 0, 1]}]', None, "3x3 matrix.*taken for 3DGS"),
        (b'{"poses": [[1, {}]]}', None, r"rows of equal length: \[\[1, {}\]\]$"),
        (b"\n" * 600_000 + b"0", None, "393,216 lines"),
        (struct.pack("<Q", 200_000) + bytes(200_000), None, "131,072 poses"),
        (TUM.encode(), b"500 500", "nine numbers of a camera matrix"),
        (TUM.replace("1305031102.1753", "0").encode(), None, "are its timestamps in seconds"),
        (TUM.replace("tz qx qy qz qw", "tz q_RS_w q_RS_x q_RS_y q_RS_z").encode(), None, "qw before qx"),
        (TUM.encode("utf-16"), None, "save it as UTF-8"),
        (npz(data=POSES[:2], inds=[0, 10**9]), None, "131,072 poses"),
        (npz(data=POSES, inds=range(21)), npz(data=np.ones((21, 5))), "fisheye"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(poses, lens, cause):
    with pytest.raises(InputError, match=cause):
        read_trajectory(poses, lens).per_frame(16)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("rounds", [25, pytest.param(300, marks=pytest.mark.long)])
def test_damage_gives_a_valid_path_or_an_input_error_within_the_caps(rounds):
    own = {"poses": POSES[:3].tolist(), "intrinsics": [500, 500, 416, 240], "size": [832, 480], "times": [0, 1, 2]}
    documents = [cameras.transforms(), cameras.blender(), cameras.camera_path(), own]
    documents += [cameras.exported(), cameras.splatting()]
    vipe = npz(data=POSES[:3], inds=range(3)), npz(data=[LENS])
    pairs = [(IMAGES, CAMERAS), (IMAGES_BIN, CAMERAS_BIN), vipe, (TUM.encode(), None)]
    pairs += [(cameras.realestate().encode(), None), *((json.dumps(document).encode(), None) for document in documents)]
    pairs += [(cameras.monst3r().encode(), b"400 0 256 0 400 144 0 0 1"), (b"1 0 0 0 5 9 0 27\n2 0 0 1 5 9 3 27", None)]
    rng, outcomes = random.Random(rounds), set()
    for _ in range(rounds):
        cases = [(damaged(poses, rng), lens) for poses, lens in pairs]
        cases += [(poses, damaged(lens, rng)) for poses, lens in pairs if lens]
        cases += [(json.dumps(altered(document, rng)).encode(), None) for document in documents]
        for poses, lens in cases:
            with capped(mebibytes=128):  # a changed timestamp can make a path of the greatest length
                try:
                    path = read_trajectory(poses, lens)
                    frames, words = path.per_frame(16), [path.source, *path.warnings]
                except InputError as error:
                    outcomes.add(bool(str(error).encode()))  # it must be possible to send the message
                    continue
            outcomes.add("read")
            " ".join(words).encode()
            assert np.isfinite(frames).all() and (path.intrinsics is None or (path.intrinsics > 0).all())
            assert np.abs(np.linalg.det(frames[:, :3, :3]) - 1).max() < 1e-4
    assert outcomes == {True, "read"}
