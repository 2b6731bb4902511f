"""Servers that the protocol tests share. Each has one rank."""

import shutil

import pytest

from tests.harness import GOLDEN, QUICK, Server
from tests.upscaler import write_upscaler


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """The quick model, no key, and no access allowed. The limits are low, so that no request is slow."""
    options = {"max_size": "160x96", "max_frames": 45, "model_aliases": "one,alias/two"}
    with Server(tmp_path_factory.mktemp("plain"), model=QUICK, **options) as server:
        yield server


@pytest.fixture(scope="session")
def file_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("outside") / "root"
    shutil.copytree(GOLDEN / "path", root / "path", ignore=shutil.ignore_patterns("*.npz"))
    for folder in (root, root.parent):
        shutil.copy(GOLDEN / "image.png", folder)
    (root / "link.png").symlink_to(root.parent / "image.png")
    return root


@pytest.fixture(scope="session")
def upscaler_file(tmp_path_factory):
    return write_upscaler(tmp_path_factory.mktemp("upscaler"))


@pytest.fixture(scope="session")
def locked(tmp_path_factory, file_root, upscaler_file):
    """A key, every kind of access that an operator can allow, an upscaler, and the golden `keys` rollout's sink."""
    options = {"allow_origins": "http://friend.test", "image_hosts": "127.0.0.1", "file_root": file_root}
    options |= {"upscaler": upscaler_file}
    with Server(tmp_path_factory.mktemp("locked"), api_key="open-sesame", sink=9, max_queue=1, **options) as server:
        yield server
