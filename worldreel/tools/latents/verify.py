"""Check shards against the manifest. Needs no torch."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from worldreel.tools.latents import store
from worldreel.tools.latents.store import Entry


def check_layout(path: Path, entry: Entry) -> str | None:
    """How the tensors in a file differ from what `entry` promises, if they do."""
    promised = {"latents": ("BF16", entry.latent_shape), "labels": ("I64", [entry.num_samples])}
    if entry.has_latents_flip:
        promised["latents_flip"] = ("BF16", entry.latents_flip_shape or [])
    try:
        with safe_open(path, "numpy") as file:
            keys = sorted(file.keys())
            found = {key: (file.get_slice(key).get_dtype(), file.get_slice(key).get_shape()) for key in keys}
            if keys != entry.keys:
                return f"holds {keys}, and the manifest says {entry.keys}"
            if found != promised:
                return f"holds {found}, and the manifest says {promised}"
            labels = file.get_tensor("labels").tolist()
    except SafetensorError as error:
        return f"is not a readable safetensors file ({error})"
    low, high = min(labels, default=None), max(labels, default=None)
    if (low, high) != (entry.labels_min, entry.labels_max):
        return f"has labels {low} to {high}, and the manifest says {entry.labels_min} to {entry.labels_max}"
    return None


def check_shard(folder: Path, entry: Entry) -> str | None:
    """What is wrong with a recorded shard, if anything."""
    path = folder / entry.file
    if not path.is_file():
        return "is missing"
    if (size := path.stat().st_size) != entry.bytes:
        return f"has {size} bytes, and the manifest says {entry.bytes}"
    if store.sha256(path) != entry.sha256:
        return "does not match its sha256"
    return check_layout(path, entry)


def verify(folder: Path) -> tuple[list[Entry], list[str]]:
    """The recorded shards, and every problem with the folder."""
    settings = store.read_settings(folder)
    entries = store.read_entries(folder)
    problems = [f"{entry.file} {fault}" for entry in entries.values() if (fault := check_shard(folder, entry))]
    strays = {path.name for path in folder.glob(store.SHARDS)} - {entry.file for entry in entries.values()}
    problems += [f"{name} is not in the manifest" for name in sorted(strays)]
    if absent := [shard for shard in range(settings["shards"]) if shard not in entries]:
        problems.append(f"the manifest lacks {len(absent)} of {settings['shards']} shards, from number {absent[0]}")
    elif any(folder.glob(store.JOURNALS)):
        problems.append("the encode stopped before it had completed the manifest")
    return list(entries.values()), problems
