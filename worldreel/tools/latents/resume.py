"""Decide what an earlier run left that still counts. Nothing on disk changes until every check has passed."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from worldreel.engine.errors import InputError
from worldreel.tools.latents import store
from worldreel.tools.latents.dataset import Dataset
from worldreel.tools.latents.store import Entry
from worldreel.tools.latents.team import Team
from worldreel.tools.latents.verify import check_shard

ADVICE = "Restore that to resume, or choose a new --out"
# Where the VAE lives does not matter, and the rest follow from the inputs, whose check has better words.
NOT_COMPARED = {"vae", "classes", "samples", "shards"}


def shard_indices(shard: int, shard_size: int, total: int) -> range:
    """A shard's samples depend on its number alone, so any rank of any run makes the same shard."""
    return range(shard * shard_size, min((shard + 1) * shard_size, total))


def _check_settings(out: Path, settings: dict[str, Any]) -> None:
    before = store.read_settings(out)
    changes = [
        f"{key} was {json.dumps(before.get(key))} and is now {json.dumps(value)}"
        for key, value in settings.items()
        if key not in NOT_COMPARED and before.get(key) != value
    ]
    if changes:
        raise InputError(f"the settings have changed since {out} was begun: {'; '.join(changes)}. {ADVICE}")


def _check_listing(out: Path, dataset: Dataset, entries: dict[int, Entry]) -> None:
    def refuse(name: str, change: str) -> InputError:
        return InputError(f"the inputs have changed since {out} was begun: {name!r} {change}. {ADVICE}")

    try:
        with (out / store.INPUTS).open("rb") as lines:
            before = {row["file"]: (row["bytes"], row["samples"]) for row in map(json.loads, lines)}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{out / store.INPUTS} is damaged ({error})") from error
    unreadable = {skip["file"] for entry in entries.values() for skip in entry.skipped}
    for file, count in zip(dataset.files, dataset.counts, strict=True):
        if file.name not in before:
            raise refuse(file.name, "is new")
        old_size, old_count = before.pop(file.name)
        if count != old_count or (file.size != old_size and file.name not in unreadable):
            raise refuse(file.name, "is different")
    if before:
        raise refuse(next(iter(before)), "is gone")


def _check_content(out: Path, dataset: Dataset, entry: Entry, shard_size: int) -> None:
    """Reread a shard's inputs only if their times have moved: a copied dataset resumes and an edited one does not."""
    skipped = {skip["index"] for skip in entry.skipped}
    indices = [index for index in shard_indices(entry.shard, shard_size, len(dataset)) if index not in skipped]
    if dataset.stamp(indices) == entry.inputs_stamp:
        return
    if hashlib.sha256(b"".join(map(dataset.digest, indices))).hexdigest() != entry.inputs_sha256:
        newest = max(indices, key=lambda index: dataset.locate(index)[0].modified)
        raise InputError(
            f"the inputs have changed since {out} was begun: the files behind {entry.file} are different "
            f"(the newest is {dataset.locate(newest)[0].name!r}). {ADVICE}"
        )


def _repaired(dataset: Dataset, entry: Entry) -> str | None:
    for skip in entry.skipped:
        try:
            dataset.load(skip["index"])
        except (InputError, OSError):
            continue
        return f"lacks {skip['file']!r}, which can now be read"
    return None


def _holds_work(out: Path, entries: dict[int, Entry]) -> bool:
    if not (out / store.SETTINGS).exists():
        for pattern in (store.SHARDS, store.MANIFEST, store.SUMMARY, store.INPUTS):
            for path in out.glob(pattern):
                raise InputError(f"{path} exists, and no {store.SETTINGS} says how it was made", "out")
    empty = {entry.file for entry in entries.values() if entry.num_samples == 0}
    return any(path.name not in empty for path in out.glob(store.SHARDS))


def _begin(out: Path, settings: dict[str, Any], dataset: Dataset, kept: list[Entry]) -> None:
    store.remove_leftovers(out)
    for name in {path.name for path in out.glob(store.SHARDS)} - {entry.file for entry in kept}:
        (out / name).unlink()  # another rank may make it again, under another name
    store.write_json(out / store.SETTINGS, settings)
    rows = zip(dataset.files, dataset.counts, strict=True)
    lines = (json.dumps({"file": file.name, "bytes": file.size, "samples": count}) + "\n" for file, count in rows)
    store.write_lines(out / store.INPUTS, lines)
    store.write_manifest(out, kept)
    (out / store.SUMMARY).unlink(missing_ok=True)


def prepare(out: Path, settings: dict[str, Any], dataset: Dataset, team: Team, say: Callable[[str], None]) -> list[int]:
    """Make `out` ready, and return the numbers of the shards still to be made. Every rank calls this."""
    entries = store.read_entries(out)
    if not _holds_work(out, entries):
        entries = {}  # a run that made nothing binds nobody to its settings
    elif team.rank == 0:
        _check_settings(out, settings)
        _check_listing(out, dataset, entries)
    team.share("checked")

    sound = []
    recorded = [entries[shard] for shard in range(settings["shards"]) if shard in entries]
    for entry in recorded[team.rank :: team.size]:
        _check_content(out, dataset, entry, settings["shard_size"])
        if fault := check_shard(out, entry) or _repaired(dataset, entry):
            say(f"{entry.file} {fault}; making it again")
        else:
            sound.append(entry.shard)
    kept = {shard for part in team.share("sound", sound) for shard in part}

    if team.rank == 0:
        _begin(out, settings, dataset, [entries[shard] for shard in sorted(kept)])
    team.share("begun")
    return [shard for shard in range(settings["shards"]) if shard not in kept]
