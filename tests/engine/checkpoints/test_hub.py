"""The hub changes, is busy, or is gone. All against a loopback stand-in."""

import shutil
import time

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from tests.engine.checkpoints.models import CHECKPOINT, INDEX, find, golden, write_shards
from worldreel.engine.checkpoints.files import open_checkpoint, remote
from worldreel.engine.errors import InputError
from worldreel.tools.weights.opening import open_weights

NAME, OLD, NEW = "owner/model", "1" * 40, "2" * 40


@pytest.fixture
def commit(hub, tmp_path):
    """The hub has the golden model. Calling this replaces its DiT upstream, by one in files of other names."""
    shutil.copytree(CHECKPOINT, hub.root / NAME)
    later = shutil.copytree(CHECKPOINT, tmp_path / "later" / NAME, ignore=shutil.ignore_patterns("*-of-*", INDEX))
    write_shards(later / "transformer", "model", {name: -tensor for name, tensor in golden("transformer").items()})
    return lambda: hub.commits.update({NEW: tmp_path / "later"})


def offline(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        return find(name)


def test_a_commit_during_a_download_changes_nothing(hub, commit):
    hub.before_reply = lambda path: path.endswith("config.json") and commit()
    spec = find(NAME)
    assert NEW in hub.commits and spec.fingerprint == find(CHECKPOINT).fingerprint
    assert all(OLD in path.parts and path.exists() for path in (*spec.files.dit, *spec.files.vae, spec.tokenizer))
    assert offline(NAME) == spec


def test_a_whole_cached_model_serves_offline_whatever_was_looked_at_since(commit):
    spec = find(NAME)
    commit()
    find(NAME, weights=False)
    assert OLD in snapshot_download(NAME, allow_patterns=[], local_files_only=True)
    hf_hub_download(NAME, "transformer/config.json")  # another program moves the cache's main
    assert offline(NAME) == spec
    updated = find(NAME)
    assert updated.fingerprint != spec.fingerprint and offline(NAME) == updated


@pytest.mark.parametrize("pin", [OLD, OLD[:7]])
def test_a_commit_can_be_named(commit, pin):
    commit()
    latest, pinned = find(NAME), find(f"{NAME}@{pin}")
    assert pinned.fingerprint == find(CHECKPOINT).fingerprint != latest.fingerprint
    assert (offline(f"{NAME}@{pin}"), offline(NAME)) == (pinned, latest)
    with pytest.raises(InputError, match="could not be fetched"):
        offline(f"{NAME}@{'3' * 40}")


def test_the_shards_of_an_index_come_from_its_commit(hub, commit):
    hub.before_reply = lambda path: len(hub.requests) > 1 and commit()
    assert open_checkpoint(f"hf://{NAME}/transformer/{INDEX}").tensors.keys() == golden("transformer").keys()


def test_every_command_takes_the_same_names(commit):
    assert find(f"hf://{NAME}/transformer").files == find(NAME).files
    for name in (NAME, str(CHECKPOINT), "demo"):
        assert {key.partition(".")[0] for key in open_weights(name).tensors} == {"transformer", "vae", "text_encoder"}
    assert open_weights(f"hf://{NAME}/transformer").tensors.keys() == golden("transformer").keys()


@pytest.mark.parametrize("reader", [find, lambda name: open_checkpoint(f"hf://{name}/transformer/{INDEX}")])
def test_a_busy_hub_is_waited_for_but_not_for_ever(hub, commit, monkeypatch, reader):
    monkeypatch.setattr(remote, "RETRY_PAUSES", ())
    with monkeypatch.context() as patch:
        patch.setattr(remote, "MAX_WAIT", 0.5)
        hub.busy_until = float("inf")
        with pytest.raises((InputError, OSError), match="429"):
            reader(NAME)
    hub.busy_until = time.monotonic() + 0.5
    assert reader(NAME)


def test_a_short_name_and_the_models_own_tiny_decoder(hub, abot_models):
    shutil.copytree(abot_models[512], hub.root / "acvlab/ABot-World-0-5B-LF")
    spec = find("abot-5b", decoder="tiny")
    assert spec.name == "acvlab/ABot-World-0-5B-LF" and spec.answers_to("abot-5b") and "Apache-2.0" in spec.description
    assert spec.tiny_decoder.path == spec.files.dit[0].with_name("taew2_2.pth") and spec.tiny_decoder.path.exists()
