"""Servers that the protocol tests share. Each has one rank and the tiny model."""

import shutil

import pytest

from tests.harness import GOLDEN, Server


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """No key, and nothing switched on. The limits are low, so that no request that it accepts is slow."""
    with Server(tmp_path_factory.mktemp("plain"), max_size="160x96", max_frames=45) as server:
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
def locked(tmp_path_factory, file_root):
    """A key, every kind of access that an operator can allow, and the sink of the golden `keys` rollout."""
    options = {"allow_origins": "http://friend.test", "image_hosts": "127.0.0.1", "file_root": file_root}
    with Server(tmp_path_factory.mktemp("locked"), api_key="open-sesame", sink=9, max_queue=1, **options) as server:
        yield server
