"""Checkpoints behind loopback HTTP servers."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from worldreel.engine.checkpoints.files import open_checkpoint, remote, sources
from worldreel.engine.errors import InputError
from worldreel.tools.weights import describe
from worldreel.tools.weights.extract import extract


@pytest.fixture
def wanted(tmp_path):
    """The `ema.` third of a.ckpt and a.safetensors."""
    shared = torch.randn(256, 256)
    tensors = {"w": torch.randn(300, 200), "t": torch.randn(200, 100).T, "top": shared[:128], "rest": shared[128:].T}
    everything = {f"ema.{name}": tensor for name, tensor in tensors.items()} | {"other": torch.randn(300_000)}
    torch.save(everything, tmp_path / "a.ckpt")
    save_file({name: tensor.contiguous().clone() for name, tensor in everything.items()}, tmp_path / "a.safetensors")
    return tensors


def fetch(location, tmp_path, prefix="ema."):
    extract(open_checkpoint(location).select(prefix), tmp_path / "out.safetensors")
    return load_file(tmp_path / "out.safetensors")


@pytest.mark.parametrize("file", ["a.ckpt", "a.safetensors"])
def test_only_the_selected_bytes_are_fetched(serve, tmp_path, wanted, file):
    server = serve(tmp_path)
    describe.index(open_checkpoint(f"{server.url}/{file}"))
    assert server.sent < 3000
    server.sent = 0
    torch.testing.assert_close(fetch(f"{server.url}/{file}", tmp_path), wanted, rtol=0, atol=0)
    selected = sum(tensor.nbytes for tensor in wanted.values())
    assert selected <= server.sent < 1.05 * selected


def test_a_dropped_connection_resumes(serve, tmp_path, wanted, monkeypatch):
    for module in (sources, remote):
        monkeypatch.setattr(module, "BLOCK", 4096)
    server = serve(tmp_path, cut_after=50_001)
    torch.testing.assert_close(fetch(f"{server.url}/a.ckpt", tmp_path), wanted, rtol=0, atol=0)
    assert server.sent < 1.05 * sum(tensor.nbytes for tensor in wanted.values())


def test_servers_that_cannot_be_used(serve, tmp_path, wanted, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_PAUSES", (0, 0))
    with pytest.raises(InputError, match="ignores Range"):
        open_checkpoint(f"{serve(tmp_path, ranges=False).url}/a.ckpt")
    with pytest.raises(InputError, match="HTTP 404") as error:
        open_checkpoint(f"{serve(tmp_path).url}/b.ckpt?signature=secret")
    assert "secret" not in str(error.value)
    with pytest.raises(OSError, match="cannot fetch"):
        open_checkpoint(f"{serve(tmp_path, cut_after=0).url}/a.ckpt")


def test_a_file_that_changes_while_it_is_read(serve, tmp_path):
    save_file({"w": torch.ones(9)}, tmp_path / "a.safetensors")
    checkpoint = open_checkpoint(f"{serve(tmp_path).url}/a.safetensors")
    save_file({"w": torch.zeros(9)}, tmp_path / "a.safetensors")
    with pytest.raises(InputError, match="changed on the server"):
        extract(checkpoint, tmp_path / "out.safetensors")


def test_the_hub_token_goes_to_the_hub_alone(hub, serve, tmp_path, wanted):
    (hub.root / "owner/model").mkdir(parents=True)
    shutil.copy(tmp_path / "a.ckpt", hub.root / "owner/model")
    store = serve(hub.root)
    hub.redirect = store.url
    for location in (
        "hf://owner/model@v2/a.ckpt",
        f"{hub.url}/owner/model/blob/v2/a.ckpt",
        f"{store.url}/owner/model/a.ckpt",
    ):
        torch.testing.assert_close(fetch(location, tmp_path), wanted, rtol=0, atol=0)
    assert hub.requests == [("GET", "/owner/model/resolve/v2/a.ckpt", "Bearer test")] * 2
    assert {token for _, _, token in store.requests} == {None}


def test_a_sharded_model_on_the_hub(hub, tmp_path):
    folder = Path(__file__).parents[2] / "golden/checkpoint/transformer"
    shutil.copytree(folder, hub.root / "owner/model/transformer")
    index = "hf://owner/model/transformer/diffusion_pytorch_model.safetensors.index.json"
    torch.testing.assert_close(fetch(index, tmp_path, "head."), fetch(folder, tmp_path, "head."), rtol=0, atol=0)
    with pytest.raises(InputError, match="of a sharded model, its index"):
        open_checkpoint("hf://owner/model/transformer")
    with pytest.raises(InputError, match="hf://OWNER/REPO/PATH"):
        open_checkpoint("hf://owner/model")
