"""Folders as people have them."""

import os
import shutil

import av
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from worldreel.engine.errors import InputError
from worldreel.tools.latents.dataset import Dataset
from worldreel.tools.latents.encode import encode

CLIP = np.random.default_rng(1).integers(0, 256, (9, 16, 32, 3), dtype=np.uint8)


def test_clutter_is_left_out_and_top_folders_are_labels(tmp_path, options):
    root = tmp_path / "in"
    wanted = ["cafe\u0301/2020/deep/b.JPG", "loose.png", "zoo/\u732b [red].PNG"]
    for name in [*wanted, "__MACOSX/zoo/a.png", ".thumbs/a.png", "zoo/._a.png", "zoo/@eaDir/a.png", "out/old.png"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(CLIP[0]).save(root / name)
    (root / ".DS_Store").touch()
    (root / "zoo" / "caption.txt").touch()
    (root / "zoo" / "loop").symlink_to(root)
    os.mkfifo(root / "pipe.png")
    dataset = Dataset(options(out=root / "out"))
    assert [file.path for file in dataset.files] == wanted
    assert (dataset.classes, dataset.ignored) == (["caf\u00e9", "zoo"], 1)
    assert [dataset.load(index).label for index in range(3)] == [0, -1, 1]


def test_odd_names_and_outputs_inside_the_input(tmp_path, pictures, options):
    root = tmp_path / "in"
    shutil.copy(root / "cat" / "0.bmp", root / "cat" / os.fsdecode(b"latin-\xe9.bmp"))
    (root / "cat" / "gone.png").symlink_to("nowhere")
    first = encode(options(out=root / "latents"))
    assert (first["num_samples"], [skip["file"] for skip in first["skipped"]]) == (11, ["cat/gone.png"])
    assert encode(options(out=root / "latents"))["shards_written"] == 0
    assert encode(options(out=root / "second"))["num_samples"] == 11
    with pytest.raises(InputError, match="input folder itself"):
        options(out=root)


def test_pictures_are_cropped_not_stretched(tmp_path, options):
    wide = np.zeros((32, 256, 3), np.uint8)
    wide[:, 80:176] = 200
    (tmp_path / "in").mkdir()
    Image.fromarray(wide).save(tmp_path / "in" / "a.png")
    sample = Dataset(options()).load(0)
    assert sample.pixels.shape == (1, 16, 32, 3) and (sample.pixels == 200).all() and sample.label == 0


def test_mixed_kinds_need_a_choice(tmp_path, pictures, options, write_video):
    write_video(tmp_path / "in" / "a.MOV", CLIP)
    with pytest.raises(InputError, match=r"videos \(such as 'a.MOV'\) and images.*--kind"):
        Dataset(options())
    assert len(Dataset(options(kind="images"))) == 10


@pytest.mark.parametrize("rotation", [90, -90, 180])
def test_a_phone_video_is_turned_upright(rotation, tmp_path, options, write_video):
    write_video(tmp_path / "in" / "12:30.mov", np.rot90(CLIP, -rotation // 90, axes=(1, 2)), rotation)
    assert np.array_equal(Dataset(options(frames=9)).load(0).pixels, CLIP)


def test_h264_keeps_its_colours_and_its_pixel_aspect(tmp_path, options):
    (tmp_path / "in").mkdir()
    # BT.709 red with black edges, in pixels twice as wide as tall. Shown 2:1, so nothing is cropped.
    planes = np.stack([np.full((64, 64), value, np.uint8) for value in (63, 102, 240)])
    planes[:, :8] = np.array([16, 128, 128])[:, None, None]
    with av.open(tmp_path / "in" / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=16, width=64, height=64, pix_fmt="yuv444p")
        stream.codec_context.colorspace, stream.codec_context.sample_aspect_ratio = 1, 2
        for _ in range(5):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv444p")))
        container.mux(stream.encode())
    dataset = Dataset(options(frames=5))
    pixels = dataset.load(0).pixels.astype(int)
    assert dataset.common_length(4) == 5
    assert np.abs(pixels[:, 8] - (255, 0, 0)).max() < 6 and pixels[:, 0].max() < 16


def test_videos_of_different_lengths(tmp_path, vaes, options, write_video):
    write_video(tmp_path / "in" / "long.mov", CLIP)
    write_video(tmp_path / "in" / "short.mov", CLIP[:6])
    (tmp_path / "in" / "torn.mov").write_bytes((tmp_path / "in" / "long.mov").read_bytes()[:5000])
    (tmp_path / "in" / "zero.mp4").touch()
    with pytest.raises(InputError, match=r"'short.mov' gives 5 frames and 'long.mov' gives 9.*--frames"):
        encode(options(vae=vaes["wan"]))
    summary = encode(options(vae=vaes["wan"], frames=9))
    reasons = {skip["file"]: skip["reason"] for skip in summary["skipped"]}
    assert summary["num_samples"] == 1 and list(reasons) == ["short.mov", "torn.mov", "zero.mp4"]
    assert reasons["short.mov"] == "has 6 frames, and a sample needs 9"


def test_crops_in_either_layout_equal_the_same_pictures(tmp_path, pictures, options, tensors):
    root = tmp_path / "crops"
    root.mkdir()
    first = np.ascontiguousarray(pictures[:7].transpose(0, 3, 1, 2))
    save_file({"images": first, "labels": np.arange(7, dtype=np.int32) + 100}, root / "a.safetensors")
    save_file({"pixels": pictures[7:]}, root / "b.safetensors")
    save_file({"images": first.astype(np.float32)}, root / "c.safetensors")
    save_file({"images": first, "labels": np.arange(2)}, root / "d.safetensors")
    (root / "e.safetensors").write_bytes(b"torn")
    summary = encode(options(source=root, out=tmp_path / "from_crops"))
    encode(options())
    assert [skip["file"][0] for skip in summary["skipped"]] == ["c", "d", "e"]
    assert tensors(tmp_path / "from_crops")["latents"].equal(tensors()["latents"])
    assert tensors(tmp_path / "from_crops")["labels"].tolist() == [*range(100, 107), 0, 0, 0]
