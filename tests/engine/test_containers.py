"""What a container may lack: the cores that it can see, and a home that it can write in."""

import pytest

from worldreel import Engine, InputError
from worldreel.engine.cores import usable_cores


@pytest.mark.parametrize(
    ("files", "limited"),
    [
        ({"cpu.max": "50000 100000\n"}, True),
        ({"cpu.max": "max 100000\n"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, False),
    ],
)
def test_threads_follow_the_cpu_quota(tmp_path, files, limited):
    unlimited = usable_cores(tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == (1 if limited else unlimited)


def test_a_data_folder_that_cannot_be_made_names_its_flag(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="--data-dir"):
        Engine("demo", data_dir=tmp_path / "file/data")
