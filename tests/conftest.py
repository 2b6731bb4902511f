import gc
import os
import shutil
from pathlib import Path

import pytest

import worldreel
from tests.harness import QUICK, Server
from worldreel.engine.heap import lasting_objects

# Every test under these is slow. The quick run does not even import them, which saves each of its workers seconds.
SLOW = [
    "cli/test_batch.py",
    "cli/test_bench.py",
    "cli/test_doctor.py",
    "cli/test_latents.py",
    "cli/test_weights.py",
    "deploy",
    "engine/abot/test_streams.py",
    "fleet",
    "server/faults/test_lasting_streams.py",
    "server/faults/test_rank_faults.py",
    "server/faults/test_restarts.py",
    "server/faults/test_storage.py",
    "server/test_behind_proxy.py",
    "server/test_four_ranks.py",
    "server/test_limits.py",
    "test_gym.py",
    "tools",
    "training",
]
# The files that use any fixture of one of these groups run on one worker, so that its processes start only once.
SHARED_FIXTURES = {"protocol": {"plain", "locked"}, "quick": {"quick_server", "quick_engine"}}

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tiny model gains nothing from threads, and ranks share the cores
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
for name in [name for name in os.environ if name.startswith("WORLDREEL_")]:
    del os.environ[name]


def is_slow(path):
    return any(path.is_relative_to(Path(__file__).parent / name) for name in SLOW)


def pytest_ignore_collect(collection_path, config):
    return True if config.getoption("markexpr") == "not slow" and is_slow(collection_path) else None


def pytest_itemcollected(item):
    if is_slow(item.path) or item.get_closest_marker("long"):
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    groups = {}
    for item in items:
        for group, fixtures in SHARED_FIXTURES.items():
            if fixtures.intersection(item.fixturenames):
                groups.setdefault(item.path, group)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(groups.get(item.path) or item.nodeid.partition("::")[0]))
    items.sort(key=lambda item: item.path not in groups)  # the groups take longest, so they start first


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with lasting_objects():
        return (yield)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report their frozen objects as leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def quick_engine(tmp_path_factory):
    """The quick model with one slot, for any test that needs no options of its own."""
    with worldreel.Engine(QUICK, device="cpu", data_dir=tmp_path_factory.mktemp("engine")) as engine:
        yield engine


@pytest.fixture(scope="session")
def quick_server(tmp_path_factory):
    """The quick model with two slots and the default limits. Tests may put files in its `file_root`."""
    file_root = tmp_path_factory.mktemp("outside")
    with Server(tmp_path_factory.mktemp("server"), model=QUICK, max_streams=2, file_root=file_root) as server:
        server.file_root = file_root
        yield server


@pytest.fixture(scope="session")
def abot_models(tmp_path_factory):
    """The golden ABot-World's folder, by the side of its reference images: the published one, and a quick one."""
    from tests.abot import write_model

    folder = tmp_path_factory.mktemp("abot")
    return {512: write_model(folder / "abot-5b"), 96: write_model(folder / "small/abot-5b", reference_size=96)}
