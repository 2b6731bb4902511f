"""Extraction against torch.load, on files that torch wrote."""

import argparse
import collections
import functools
import json
import random
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from worldreel.engine.checkpoints.files import open_checkpoint, reading
from worldreel.engine.checkpoints.files.tensors import DTYPES
from worldreel.engine.errors import InputError
from worldreel.tools.weights import describe
from worldreel.tools.weights.extract import extract

GOLDEN = Path(__file__).parents[2] / "golden"


class AttributeDict(dict):
    pass


class Config:
    """Like omegaconf's nodes: parents and children point at each other."""

    def __init__(self, parent=None):
        self.parent = parent
        self.content = {} if parent else {"child": Config(self)}


def raw(tensor):
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (got[name].dtype, got[name].shape, raw(got[name])) == (tensor.dtype, tensor.shape, raw(tensor)), name


def extracted(path, prefix="", dtype=None):
    out = path.parent / "out.safetensors"
    extract(open_checkpoint(path).select(prefix), out, dtype)
    return load_file(out)


def views():
    base = torch.randn(6, 8, 10, generator=torch.Generator().manual_seed(0))
    tagged = base[0] + 1
    tagged.note = "an attribute"
    return {
        "base": base,
        "tied": base,
        "transposed": base[1].T,
        "sliced": base[2:5, ::3, 1:7:2],
        "row": base[4, 3],
        "expanded": base[0, :, :1].expand(3, 8, 5),
        "alone.transposed": torch.arange(12).view(3, 4).T,
        "channels_last": (base * 2).view(2, 3, 8, 10).contiguous(memory_format=torch.channels_last),
        "scalar": base[1, 2, 3],
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Parameter(base.bfloat16()[:, 2]),
        "tagged": tagged,
    }


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_views_and_shared_storage_equal_torch_load(tmp_path, protocol):
    path = tmp_path / "a.ckpt"
    state = {f"ema.{name}": tensor for name, tensor in views().items()} | {"ema_other.x": torch.ones(2)}
    torch.save({"state_dict": collections.OrderedDict(state)}, path, pickle_protocol=protocol)
    loaded = torch.load(path, weights_only=False)["state_dict"]
    expected = {name: loaded[f"ema.{name}"] for name in views()}
    assert_same(extracted(path, "state_dict.ema."), expected)
    assert_same(extracted(path, "state_dict.ema"), expected)
    assert_same(extracted(path, "state_dict.ema.row"), {"row": expected["row"]})
    assert_same(dict(reading.load_tensors(open_checkpoint(path).select("state_dict.ema.").tensors)), expected)


def test_random_views_larger_than_a_block(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK", 256)
    rng, tensors = random.Random(0), {}
    for number in range(40):
        shape = [rng.randint(1, 9) for _ in range(rng.randint(1, 4))]
        base = torch.arange(np.prod(shape)).to(rng.choice([torch.int16, torch.float64])).view(shape)
        view = base[tuple(slice(rng.randrange(n) // 2, None, rng.randint(1, 2)) for n in shape)]
        tensors[str(number)] = view.permute(rng.sample(range(len(shape)), len(shape)))
    torch.save(tensors, tmp_path / "a.pt")
    assert_same(extracted(tmp_path / "a.pt"), torch.load(tmp_path / "a.pt"))


def test_every_dtype(tmp_path):
    names = [name for name, dtype in DTYPES.items() if dtype.safetensors]
    tensors = {name: torch.arange(15.0).view(3, 5).to(getattr(torch, name))[1:].T for name in names}
    torch.save(tensors, tmp_path / "a.pt")
    assert_same(extracted(tmp_path / "a.pt"), tensors)


def test_dtype_converts_floats_only_and_refuses_overflow(tmp_path):
    weights, steps = torch.randn(4, 5).T, torch.tensor([70000])
    fp8 = weights.to(torch.float8_e4m3fn)
    torch.save({"a": {"w": weights, "n": steps, "q": fp8}, "big": steps.float()}, tmp_path / "a.pt")
    expected = {"w": weights.bfloat16(), "n": steps, "q": fp8.bfloat16()}
    assert_same(extracted(tmp_path / "a.pt", "a.", "bf16"), expected)
    with pytest.raises(InputError, match="'big' has values too large for float16"):
        extracted(tmp_path / "a.pt", dtype="float16")
    with pytest.raises(InputError, match="'int8' is not one of"):
        extracted(tmp_path / "a.pt", dtype="int8")


def test_foreign_objects_are_passed_over(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    loop = [torch.ones(1)]
    loop.append(loop)
    foreign = [Config(), argparse.Namespace(lr=1), Path("x"), np.arange(3), np.float32(1), np.random.RandomState(0)]
    foreign += [{1, 2}, b"bytes", functools.partial(max, 1), torch.device("cpu"), torch.Size([1]), torch.float16]
    checkpoint = {
        "hyper_parameters": AttributeDict(objects=foreign, scale=torch.ones(2)),
        "state_dict": model.state_dict(),
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}}],
        "pair": (1, torch.zeros(1)),
        "loop": loop,
    }
    torch.save(checkpoint, tmp_path / "a.ckpt")
    assert_same(extracted(tmp_path / "a.ckpt", "state_dict."), model.state_dict())
    listing = open_checkpoint(tmp_path / "a.ckpt")
    others = {name for name in listing.tensors if not name.startswith("state_dict.")}
    assert others == {"hyper_parameters.scale", "optimizer_states.0.state.0.exp_avg", "pair.1", "loop.0"}
    assert "argparse.Namespace" in listing.foreign


def test_a_tensor_that_cannot_be_read_stops_only_its_own_branch(tmp_path):
    bad = {
        "sparse": torch.eye(2).to_sparse(),
        "meta": torch.empty(2, device="meta"),
        "conj": torch.ones(2, dtype=torch.complex64).conj(),
        "twice.w": torch.ones(1),
        "twice": {"w": torch.zeros(1)},
    }
    torch.save({"good": {"w": torch.ones(2)}, **bad}, tmp_path / "a.pt")
    assert_same(extracted(tmp_path / "a.pt", "good."), {"w": torch.ones(2)})
    for name in ("sparse", "meta", "conj", "twice.w"):
        with pytest.raises(InputError, match=f"cannot read tensor '{name}'"):
            extracted(tmp_path / "a.pt", name)


@pytest.mark.parametrize("kind", ["as saved", "zip64", "deflated"])
def test_index_offsets_point_at_the_values(tmp_path, monkeypatch, kind):
    path, tensors = tmp_path / "a.pt", views()
    torch.save(tensors, path)
    if kind != "as saved":
        if kind == "zip64":
            monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 16)
        method = zipfile.ZIP_DEFLATED if kind == "deflated" else zipfile.ZIP_STORED
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "b.pt", "w", method) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
        path = tmp_path / "b.pt"
        assert (b"PK\x06\x06" in path.read_bytes()) == (kind == "zip64")
    assert_same(extracted(path), tensors)
    entries = describe.index(open_checkpoint(path))["tensors"]
    assert [entry["name"] for entry in entries] == list(tensors)
    for entry, tensor in zip(entries, tensors.values(), strict=True):
        described = [entry[key] for key in ("shape", "stride", "storage_offset", "contiguous", "numel")]
        assert described == [
            tensor.shape,
            tensor.stride(),
            tensor.storage_offset(),
            tensor.is_contiguous(),
            tensor.numel(),
        ]
        with zipfile.ZipFile(path) as archive:
            assert entry["crc32"] == zlib.crc32(archive.read(entry["record"]))
        if kind == "deflated":
            assert entry["file_offset"] is None
        elif entry["contiguous"]:
            assert path.read_bytes()[entry["file_offset"] :][: entry["bytes"]] == raw(tensor)


def test_a_file_saved_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(views(), tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert not open_checkpoint(tmp_path / "a.pt").checksums
    assert_same(extracted(tmp_path / "a.pt"), views())


def test_sharded_folder(tmp_path):
    folder = GOLDEN / "checkpoint" / "transformer"
    expected = {name: tensor for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()}
    extract(open_checkpoint(folder), tmp_path / "out.safetensors")
    assert_same(load_file(tmp_path / "out.safetensors"), expected)
    with pytest.raises(InputError, match="name one of text_encoder/, transformer/, vae/"):
        open_checkpoint(folder.parent)


def test_shards_that_disagree(tmp_path):
    save_file({"w": torch.ones(1)}, tmp_path / "a.safetensors")
    save_file({"w": torch.ones(1)}, tmp_path / "b.safetensors")
    with pytest.raises(InputError, match="'w' is in both"):
        open_checkpoint(tmp_path)
    for shards, message in [
        ({"v": "a.safetensors"}, "'v' is missing from"),
        ({"w": "c.safetensors"}, r"c\.safetensors does not exist"),
        ({"w": "../a.safetensors"}, "outside its folder"),
    ]:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        with pytest.raises(InputError, match=message):
            open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("manifest", "model"),
    [
        ("transformer_14b", "LingBot-World DiT, 14B"),
        ("transformer_1.3b", "LingBot-World DiT, 1.3B"),
        ("vae_original", "Wan 2.1 VAE (original names)"),
        ("text_encoder_original", "UMT5 encoder (original names)"),
    ],
)
def test_published_models_are_recognised(tmp_path, manifest, model):
    entries = json.loads((GOLDEN / "manifests" / f"{manifest}.json").read_text())
    one = torch.zeros(())
    tensors = {name: one.expand(entry if type(entry) is list else entry["shape"]) for name, entry in entries.items()}
    torch.save({"ema": tensors}, tmp_path / "a.pt")
    assert describe.recognise(open_checkpoint(tmp_path / "a.pt")) == {"ema.": model}
