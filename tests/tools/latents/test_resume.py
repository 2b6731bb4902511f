"""Reruns after a stop, after damage, and after a change."""

import itertools
import json
import os
import shutil
import sys

import pytest

from worldreel.engine.errors import InputError
from worldreel.tools.latents import store
from worldreel.tools.latents.decode import decode
from worldreel.tools.latents.encode import encode
from worldreel.tools.latents.verify import verify


def shard_bytes(out):
    return {path.name: path.read_bytes() for path in sorted(out.glob(store.SHARDS))}


def everything(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def test_a_stop_at_every_step_on_disk_resumes_to_the_same_bytes(tmp_path, pictures, options):
    """A kill leaves the folder as it was at that instant, so copy it around each file operation of a real run."""
    out, states, numbers = tmp_path / "out", {}, itertools.count()
    usual = dict(flip=True, sample=True, shard_size=5)
    watching = [True]

    def copy_state(event, args):
        on_disk = event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod")
        if watching and on_disk and str(args[0]).startswith(str(out)):
            watching.pop()
            state = frozenset(everything(out).items())
            if state and state not in states:
                states[state] = shutil.copytree(out, tmp_path / f"stop{next(numbers)}")
            watching.append(True)

    sys.addaudithook(copy_state)
    try:
        encode(options(**usual))
    finally:
        watching.clear()  # an audit hook cannot be removed
    found = set()
    for stopped in states.values():
        if len(store.read_entries(stopped)) < 2 and (stopped / store.SETTINGS).exists():
            assert verify(stopped)[1]
        found.add(encode(options(**usual, out=stopped))["shards_found"])
        assert shard_bytes(stopped) == shard_bytes(out)
        assert (stopped / store.MANIFEST).read_bytes() == (out / store.MANIFEST).read_bytes()
        assert sorted(os.listdir(stopped)) == sorted(os.listdir(out))
    assert found == {0, 1, 2} and len(states) >= 15


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


def edit_manifest(path, **changes):
    manifest = path.with_name(store.MANIFEST)
    lines = [json.loads(line) for line in manifest.read_text().splitlines()]
    lines[2] |= changes
    manifest.write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (flip_a_byte, "does not match its sha256"),
        (lambda path: os.truncate(path, 100), "has 100 bytes"),
        (os.unlink, "is missing"),
        (lambda path: edit_manifest(path, num_samples=3), "the manifest says"),
        (lambda path: edit_manifest(path, labels_max=7), "has labels 1 to 1"),
        (lambda path: edit_manifest(path, file="../elsewhere"), "is not in the manifest"),
        (lambda path: os.truncate(m := path.with_name(store.MANIFEST), m.stat().st_size - 9), "is not in the manifest"),
    ],
)
def test_verify_names_damage_and_a_rerun_repairs_it(damage, words, tmp_path, pictures, options):
    out = tmp_path / "out"
    encode(options())
    whole = shard_bytes(out)
    damage(out / store.shard_name(0, 2))
    problem = verify(out)[1][0]
    assert words in problem and store.shard_name(0, 2) in problem
    summary = encode(options())
    assert (summary["shards_found"], summary["shards_written"], summary["num_samples"]) == (2, 1, 10)
    assert shard_bytes(out) == whole and verify(out)[1] == []


def test_changed_settings_are_refused_and_nothing_is_touched(tmp_path, vaes, pictures, options):
    encode(options())
    before = everything(tmp_path / "out")
    changes = {
        'size was "32x16" and is now "16x16"': {"width": 16},
        "shard_size was 4": {"shard_size": 5},
        "flip was false": {"flip": True},
        "posterior was": {"sample": True},
        "normalized was": {"normalize": True},
        "precision was": {"precision": "fast"},
        "vae_sha256 was": {"vae": vaes["other"]},
    }
    for words, change in changes.items():
        with pytest.raises(InputError, match=words):
            encode(options(**change))
    with pytest.raises(InputError, match="not the VAE that made"):
        decode(tmp_path / "out", vae_source=vaes["other"])
    assert everything(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (os.unlink, "'cat/1.bmp' is gone"),
        (lambda path: shutil.copy(path, path.with_name("x.bmp")), "'cat/x.bmp' is new"),
        (lambda path: os.truncate(path, 99), "'cat/1.bmp' is different"),
        (flip_a_byte, "newest is 'cat/1.bmp'"),
    ],
)
def test_changed_inputs_are_refused(change, words, tmp_path, pictures, options):
    encode(options())
    before = everything(tmp_path / "out")
    change(tmp_path / "in" / "cat" / "1.bmp")
    with pytest.raises(InputError, match=words):
        encode(options())
    assert everything(tmp_path / "out") == before


def test_copied_inputs_and_a_moved_vae_resume(tmp_path, vaes, pictures, options):
    encode(options())
    source = shutil.copytree(tmp_path / "in", tmp_path / "copy", copy_function=shutil.copy)
    shutil.copytree(vaes["flux2"], tmp_path / "pipeline" / "vae")
    assert encode(options(source=source, vae=str(tmp_path / "pipeline"), batch_size=1))["shards_found"] == 3


def test_a_repaired_file_joins_its_shard(tmp_path, pictures, options):
    encode(options(out=tmp_path / "clean"))
    path = tmp_path / "in" / "cat" / "5.bmp"
    data = path.read_bytes()
    path.write_bytes(data[:60])
    assert encode(options())["num_skipped"] == 1
    path.write_bytes(data)
    assert encode(options())["shards_written"] == 1
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "clean")


def test_other_peoples_files_and_newer_formats_are_left_alone(tmp_path, pictures, options):
    out = tmp_path / "out"
    out.mkdir()
    (out / store.shard_name(0, 0)).write_text("theirs")
    with pytest.raises(InputError, match="says how it was made"):
        encode(options())
    (out / store.SETTINGS).write_text('{"version": 2}')
    for command in (lambda: encode(options()), lambda: verify(out), lambda: decode(out)):
        with pytest.raises(InputError, match="format version 2"):
            command()
    assert (out / store.shard_name(0, 0)).read_text() == "theirs"
