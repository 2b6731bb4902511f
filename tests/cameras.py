"""One camera path, saved as each tool saves it. The conventions are spelled out again here, apart from the readers'."""

import json
import math
from pathlib import Path

import numpy as np
from PIL import Image

GOLDEN = Path(__file__).parent / "golden/path"
COLMAP = Path(__file__).parent / "data/cameras"
POSES = np.load(GOLDEN / "poses.npy").astype(float)[:21]
LENS = np.array([520.0, 450.0, 416.0, 240.0])
WIDTH, HEIGHT, FOCAL = 96, 64, 60  # the same lens with square pixels, which is all that some formats can describe
OPENGL = POSES @ np.diag([1, -1, -1, 1])
SHUFFLED = np.random.default_rng(0).permutation(len(POSES)).tolist()


def quaternion(m):
    """(x, y, z, w), for turns of less than 180 degrees."""
    w = math.sqrt(1 + np.trace(m[:3, :3])) / 2
    return [(m[2, 1] - m[1, 2]) / (4 * w), (m[0, 2] - m[2, 0]) / (4 * w), (m[1, 0] - m[0, 1]) / (4 * w), w]


def line(*values):
    return " ".join(f"{value:.9f}" for value in values) + "\n"


def tum(poses=POSES, fps=16):
    rows = (f"{1305031102.1753 + i / fps:.4f} " + line(*pose[:3, 3], *quaternion(pose)) for i, pose in enumerate(poses))
    return "# ground truth trajectory\n# timestamp tx ty tz qx qy qz qw\n" + "".join(rows)


def realestate():
    lens = LENS / [832, 480, 832, 480]
    rows = (f"{9000 + 62500 * i} " + line(*lens, 0, 0, *np.linalg.inv(p)[:3].flat) for i, p in enumerate(POSES))
    return "https://example.com/watch?v=1\n" + "".join(rows)


def transforms():
    lens = dict(zip(("fl_x", "fl_y", "cx", "cy"), (2 * LENS).tolist(), strict=True))
    frames = [{"file_path": f"images/frame_{i:05}.png", "transform_matrix": OPENGL[i].tolist()} for i in SHUFFLED]
    return {"camera_model": "OPENCV", "w": 1664, "h": 960, **lens, "frames": frames}


def blender():
    scaled = OPENGL @ np.diag([2, 2, 2, 1])
    frames = [{"file_path": f"./train/r_{i}", "transform_matrix": scaled[i].tolist()} for i in SHUFFLED]
    return {"camera_angle_x": 2 * math.atan(WIDTH / 2 / FOCAL), "frames": frames}


def camera_path():
    fov = math.degrees(2 * math.atan(HEIGHT / 2 / FOCAL))
    cameras = [{"camera_to_world": pose.ravel().tolist(), "fov": fov, "aspect": 1.5} for pose in OPENGL]
    view = {"camera_type": "perspective", "render_width": WIDTH, "render_height": HEIGHT, "fps": 16.0, "seconds": 1.3}
    return {"keyframes": [{"matrix": [0] * 16}], **view, "camera_path": cameras}


def monst3r(poses=POSES):
    """Its world is that of the first frame."""
    poses = np.linalg.inv(poses[0]) @ poses
    return "".join(f"{float(i)} " + line(*p[:3, 3], *np.roll(quaternion(p), 1)) for i, p in enumerate(poses))


def exported():
    """By `ns-export cameras`."""
    return [{"file_path": f"images/frame_{i:05}.png", "transform": OPENGL[i, :3].tolist()} for i in SHUFFLED]


def splatting():
    lens = {"width": WIDTH, "height": HEIGHT, "fx": FOCAL, "fy": FOCAL}
    cameras = [{"position": pose[:3, 3].tolist(), "rotation": pose[:3, :3].tolist()} for pose in POSES]
    return [{"id": n, "img_name": f"{i:05}", **cameras[i], **lens} for n, i in enumerate(SHUFFLED)]


def save_all(folder):
    """By format, what a user would name."""
    for name in ("npy", "blender/train", "vipe/pose", "vipe/intrinsics"):
        (folder / name).mkdir(parents=True)
    np.save(folder / "npy/poses.npy", POSES)
    np.save(folder / "npy/intrinsics.npy", LENS)
    np.savez(folder / "vipe/pose/clip.npz", data=POSES[SHUFFLED].astype(np.float32), inds=SHUFFLED)
    np.savez(folder / "vipe/intrinsics/clip.npz", data=np.tile(2 * LENS, (21, 1)), inds=range(21))
    Image.new("1", (WIDTH, HEIGHT)).save(folder / "blender/train/r_0.png")
    texts = {
        "TUM": ("groundtruth.txt", tum()),
        "RealEstate10K": ("0a1b.txt", realestate()),
        "nerfstudio": ("transforms.json", json.dumps(transforms(), indent=1)),
        "Blender": ("blender/transforms_train.json", json.dumps(blender(), indent=1)),
        "camera_path": ("2024-01-01.json", json.dumps(camera_path(), indent=1)),
    }
    for name, text in texts.values():
        (folder / name).write_text(text)
    return {kind: folder / name for kind, (name, _) in texts.items()} | {
        "npy": folder / "npy",
        "ViPE": folder / "vipe",
        "COLMAP text": COLMAP / "colmap-text",
        "COLMAP binary": COLMAP / "colmap-binary/images.bin",
    }
