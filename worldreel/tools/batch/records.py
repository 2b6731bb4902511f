"""A clip's record: the JSON file beside it, which says how it was made and lets a later run tell that it is done.

Version 2 added the request's options and the engine's provenance, and its digest covers both.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.files import whole_file
from worldreel.engine.inputs.camera import poses_at
from worldreel.engine.inputs.options import RequestOptions
from worldreel.engine.inputs.walk import Walk
from worldreel.tools.batch.lines import Line

VERSION = 2
READABLE_VERSIONS = (1, 2)

Record = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    """All that a batch's clips depend on besides their lines."""

    provenance: dict[str, Any]  # a `Provenance`, as JSON
    max_size: str
    chunk_frames: int
    released_identity: str  # what the digest of a version 1 record covered of it
    preset_flags: dict[str, Any] = field(default_factory=dict)  # sent to a server with each line
    through_mp4: bool = False  # other formats are converted from a server's MP4

    def digest(self, line: Line) -> str:
        """It changes if the line would give another video. Renaming a file or upgrading changes nothing."""
        identity: dict[str, Any] = self.provenance | {"model": None, "worldreel_version": None}
        identity["decoder"] = identity.get("decoder", {}) | {"name": None}
        if line.params.upscale_factor() == 1:
            identity.pop("upscaler", None)
        identity["preset_flags"] = self.preset_flags
        identity["converted"] = self.through_mp4 and not line.out.lower().endswith(".mp4")
        if line.params.size is None and line.params.width is None:
            identity["max_size"] = self.max_size  # which the default size follows
        return line.digest(identity)

    def has_made(self, line: Line, record: Record) -> bool:
        """Whether the record is of the video that this line would give."""
        if record.get("status") != "completed":
            return False
        if record["version"] == 1:
            return self._version_1_could_tell() and record["digest"] == line.digest(self.released_identity)
        return record["digest"] == self.digest(line)

    def _version_1_could_tell(self) -> bool:
        """Its digest covered neither a tiny decoder's weights and scaling, nor the options that came after it."""
        tiny_decoder = self.provenance.get("decoder", {}).get("latents") is not None
        return not (tiny_decoder or self.provenance.get("sage_attention") or self.provenance.get("fp16_decoder"))


def released_local_identity(config: EngineConfig, spec: ModelSpec) -> str:
    """Character for character as version 1 wrote it."""
    names = ("chunk_frames", "sink", "window", "timesteps", "sigmas", "renoise", "shift", "points", "steps")
    preset = ", ".join(f"{name}={getattr(spec.preset, name)!r}" for name in names)
    options = {"precision": config.precision, "fp8_attention": config.fp8_attention, "decoder": config.decoder}
    if config.fp16_decoder or config.attention == "sage":  # version 1 had neither, so it made no such clip
        options["lossy"] = True
    return f"{spec.fingerprint} Preset({preset}) {options} {config.max_size}"


def describe_clip(options: RequestOptions, setup: Setup, walk: Walk) -> Record:
    """Its camera is in the form that `trajectory` reads."""
    origin = walk.origin
    latent_poses = np.concatenate([inputs.poses for inputs in walk.inputs.values()])
    poses = poses_at(latent_poses, np.arange(walk.frames) / 4).round(9) + 0.0  # adding 0.0 turns -0.0 into 0.0
    return {
        "seed": walk.seed,
        "actions": options.actions,
        "options": options.given(),
        **setup.provenance,
        "preset": origin.preset.as_dict(),
        "num_frames": walk.frames,
        "fps": options.fps,
        "size": list(origin.size.times(options.upscale)),
        "intrinsics": [pixels * options.upscale for pixels in origin.intrinsics],
        "poses": poses.tolist(),
    }


def record_file(video: Path) -> Path:
    return video.with_suffix(".json")


def read_record(video: Path) -> Record:
    """Empty if the video has none, or if the file beside it is something else."""
    with suppress(OSError, ValueError, RecursionError):
        record = json.loads(record_file(video).read_bytes())
        if isinstance(record, dict) and record.get("version") in READABLE_VERSIONS and "digest" in record:
            return record
    return {}


def write_record(video: Path, record: Record) -> None:
    with whole_file(record_file(video)) as partial:
        partial.write_text(json.dumps({"version": VERSION} | record) + "\n")
