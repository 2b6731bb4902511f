"""What a published model's files do not say about it. It is known by the name of its repository, folder or file."""

from dataclasses import dataclass
from pathlib import Path

LINGBOT_BASE = "robbyant/lingbot-world-v2-14b-causal-fast"
WAN_BASE = "Wan-AI/Wan2.1-T2V-1.3B"


@dataclass(frozen=True)
class Published:
    names: tuple[str, ...]
    description: str
    preset: str | None = None  # None: the default, as the model's config amends it
    base: str = WAN_BASE  # has the VAE, text encoder and tokenizer, if the model does not
    file: str | None = None  # the DiT, in a repository that holds other checkpoints too
    refusal: str | None = None


LINGBOT_2 = Published(
    tuple(f"lingbot-world-v2-{end}" for end in ("14b-causal-fast-diffusers", "14b-causal-fast", "1.3b-causal-fast")),
    "LingBot-World 2.0. The weights are CC BY-NC-SA 4.0: non-commercial use only.",
    base=LINGBOT_BASE,
)
LINGBOT_1 = Published(("lingbot-world-fast", "lingbot-world-fast-diffusers"), "LingBot-World Fast (v1).", "v1")
SELF_FORCING = Published(
    ("self-forcing", "self-forcing-dmd.pt"),
    "Self-Forcing, text to video.",
    "self-forcing",
    file="checkpoints/self_forcing_dmd.pt",
)
CAUSVID = Published(
    ("causvid",),
    "CausVid",
    file="autoregressive_checkpoint/model.pt",
    refusal="it restarts from re-encoded frames every 81 frames, and its schedule is unconfirmed",
)
LONGLIVE = Published(
    ("longlive-1.3b", "longlive-base.pt"),
    "LongLive",
    file="models/longlive_base.pt",
    refusal="it needs its LoRA, and recomputes its window at a change of prompt",
)
KREA = Published(
    ("krea-realtime-video", "krea-realtime-video-14b.safetensors"),
    "Krea Realtime",
    file="krea-realtime-video-14b.safetensors",
    refusal="it recomputes its context from re-encoded frames before every chunk",
)
PUBLISHED = (LINGBOT_2, LINGBOT_1, SELF_FORCING, CAUSVID, LONGLIVE, KREA)


def by_name(name: str) -> Published | None:
    path = Path(name)
    if path.parent.name == "snapshots":  # the hub's cache: models--OWNER--NAME/snapshots/COMMIT
        path = Path(path.parents[1].name.rpartition("--")[2])
    key = path.name.lower().replace("_", "-")
    return next((model for model in PUBLISHED if key in model.names or (model.file and path.match(model.file))), None)
