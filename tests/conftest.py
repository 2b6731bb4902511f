import os
import shutil

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tiny model gains nothing from threads, and ranks share the cores
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
for name in [name for name in os.environ if name.startswith("WORLDREEL_")]:
    del os.environ[name]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
