"""Damaged and hostile files get a message, and never a crash, a hang or an output."""

import argparse
import contextlib
import os
import random
import subprocess
import zipfile

import pytest
import torch
from safetensors.torch import save_file

from worldreel.engine.checkpoints.files import open_checkpoint
from worldreel.engine.checkpoints.files.reading import read_tensors
from worldreel.engine.errors import InputError
from worldreel.tools.weights import describe
from worldreel.tools.weights.extract import extract


@pytest.fixture
def saved(tmp_path):
    base = torch.arange(24.0).view(4, 6)
    state = {"whole": torch.nn.Parameter(torch.ones(5)), "view": base.T[1:], "fp8": base.to(torch.float8_e5m2)}
    torch.save({"model": state, "args": argparse.Namespace(sizes=[1, (2, 3)])}, tmp_path / "a.pt")
    return tmp_path / "a.pt"


def records(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, contents, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return path


@pytest.mark.parametrize("name", ["model.whole", "model.view"])
def test_a_flipped_byte_names_the_tensor_and_keeps_the_old_output(saved, name):
    data = bytearray(saved.read_bytes())
    data[open_checkpoint(saved).tensors[name].storage.offset + 1] ^= 1
    saved.write_bytes(data)
    out = saved.with_name("out.safetensors")
    with pytest.raises(InputError, match=f"tensor '{name}'.*CRC-32"):
        extract(open_checkpoint(saved), out)
    assert list(saved.parent.iterdir()) == [saved]
    out.write_text("earlier")
    with pytest.raises(InputError):
        extract(open_checkpoint(saved), out)
    assert out.read_text() == "earlier"


def test_truncated_files(saved):
    other = saved.with_name("b.safetensors")
    save_file({"w": torch.ones(100)}, other)
    for path in (saved, other):
        data = path.read_bytes()
        for length in (10, 40, len(data) // 2, len(data) - 1):
            path.write_bytes(data[:length])
            with pytest.raises(InputError, match="truncated"):
                open_checkpoint(path)


class Call:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def test_a_pickle_that_tries_to_run_code(tmp_path):
    marker = tmp_path / "ran"
    for call in (
        Call(os.system, f"touch {marker}"),
        Call(subprocess.call, ["touch", str(marker)]),
        Call(eval, f"open({str(marker)!r}, 'w')"),
        Call(open, str(marker), "w"),
    ):
        torch.save({"w": torch.ones(1), "x": argparse.Namespace(deep=call)}, tmp_path / "a.pt")
        with pytest.raises(InputError, match="tries to run code"):
            open_checkpoint(tmp_path / "a.pt")
    # A call that is on no list is not made either.
    torch.save({"w": torch.ones(1), "x": Call(torch.save, 1, str(marker))}, tmp_path / "a.pt")
    assert open_checkpoint(tmp_path / "a.pt").foreign == {"torch.serialization.save"}
    assert not marker.exists()


def test_a_prefix_that_matches_nothing(saved):
    with pytest.raises(InputError, match=r"prefix 'modle\.' matches no tensor.*nearest are 'model'"):
        open_checkpoint(saved).select("modle.")


def test_files_of_other_kinds(tmp_path):
    path = tmp_path / "a.pt"
    for data, message in [
        (b"", "is empty"),
        (b"<!DOCTYPE html><html>", "DOCTYPE"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
    ]:
        path.write_bytes(data)
        with pytest.raises(InputError, match=message):
            open_checkpoint(path)
    with pytest.raises(InputError, match=r"not one from torch\.save"):
        open_checkpoint(write_zip(path, {"notes.txt": b""}))
    torch.save({"w": torch.ones(1)}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"before 1\.6"):
        open_checkpoint(path)
    torch.save(torch.nn.Linear(1, 1), path)
    with pytest.raises(InputError, match=r"Linear.*save a state_dict"):
        open_checkpoint(path).select()


def test_the_output_is_never_the_input(tmp_path):
    path = tmp_path / "a.safetensors"
    save_file({"m.w": torch.ones(1)}, path)
    (tmp_path / "link.safetensors").symlink_to(path)
    for source, out in [(path, path), (path, tmp_path / "link.safetensors"), (tmp_path / "link.safetensors", path)]:
        with pytest.raises(InputError, match="is the input"):
            extract(open_checkpoint(source).select("m."), out)


def test_small_pickles_that_spell_huge_things(tmp_path):
    tree = [torch.ones(1)]
    for _ in range(40):
        tree = [tree, tree]
    torch.save(tree, tmp_path / "a.pt")
    with pytest.raises(InputError, match="beyond reason"):
        open_checkpoint(tmp_path / "a.pt")
    torch.save(torch.ones(1).expand(2**30, 2**30), tmp_path / "a.pt")
    with pytest.raises(InputError, match="free"):
        extract(open_checkpoint(tmp_path / "a.pt"), tmp_path / "out.safetensors")
    far_memo, deep_key = b"\x80\x02}r\xff\xff\xff\x7f.", b"\x80\x02})" + b"\x85" * 100_000 + b"Ns."
    for data in (far_memo, deep_key):
        assert not open_checkpoint(write_zip(tmp_path / "a.pt", {"a/data.pkl": data})).tensors


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        changes = [(1, rng.randbytes(1)), (1, bytes([data[at] ^ 1])), (4, b"\xff" * 4), (rng.randrange(9), b"")]
        length, new = rng.choice([*changes, (0, data[other : other + 8]), (1, data[other : other + 1])])
        data[at : at + length] = new
    return bytes(data)


@pytest.mark.parametrize("target", ["zip", "deflated", "pickle", "safetensors", "index"])
@pytest.mark.parametrize(
    "rounds", [150, pytest.param(int(os.environ.get("FUZZ_ROUNDS", 1000)), marks=pytest.mark.slow)]
)
def test_seeded_fuzzing(saved, target, rounds):
    rng, contents = random.Random(target), records(saved)
    save_file({"a.w": torch.ones(2, 3), "b": torch.arange(3)}, saved.with_name("s.safetensors"), {"format": "pt"})
    original = {
        "zip": saved.read_bytes(),
        "deflated": write_zip(saved.with_name("d.pt"), contents, zipfile.ZIP_DEFLATED).read_bytes(),
        "pickle": contents["a/data.pkl"],
        "safetensors": saved.with_name("s.safetensors").read_bytes(),
        "index": b'{"metadata": {}, "weight_map": {"a.w": "s.safetensors", "b": "s.safetensors"}}',
    }[target]
    path = saved.with_name("fuzzed.json" if target == "index" else "fuzzed")
    read = 0
    for _ in range(rounds):
        path.unlink(missing_ok=True)
        if target == "pickle":  # with a matching CRC, so that the damage reaches the parser
            write_zip(path, contents | {"a/data.pkl": mutate(original, rng)})
        else:
            path.write_bytes(mutate(original, rng))
        with contextlib.suppress(InputError):
            checkpoint = open_checkpoint(path).select()
            describe.index(checkpoint)
            list(describe.tree(checkpoint.tensors))
            for name, blocks in read_tensors(checkpoint.tensors):
                assert sum(map(len, blocks)) == checkpoint.tensors[name].nbytes
            read += 1
    assert 0 < read < rounds
