"""What a published model's files do not say about it. It is known by the name of its repository, folder or file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath

from worldreel.engine.checkpoints.locate import SHORT_NAMES, own_names

LINGBOT_BASE = "robbyant/lingbot-world-v2-14b-causal-fast"
WAN_BASE = "Wan-AI/Wan2.1-T2V-1.3B"


@dataclass(frozen=True)
class Published:
    pattern: str  # found in its name, written in lower case with hyphens
    description: str
    preset: str | None = None  # None: the default, as the model's config amends it
    base: str = WAN_BASE  # has the VAE, text encoder and tokenizer, if the model does not
    file: str | None = None  # the DiT, in a repository that holds other checkpoints too
    refusal: str | None = None


LINGBOT_2 = Published(
    r"lingbot-world-v2-[\d.-]+b-causal-fast\b",
    "LingBot-World 2.0. The weights are CC BY-NC-SA 4.0: non-commercial use only.",
    base=LINGBOT_BASE,
)
LINGBOT_1 = Published(r"lingbot-world-fast\b", "LingBot-World Fast (v1).", "v1")
ABOT_IRIS = Published(
    r"abot-world-.*\biris\b",
    "ABot-World Iris",
    refusal="its files and their licence have not been seen, and it is run in another way than its predecessor. "
    "Use --model abot-5b",
)
ABOT = Published(
    r"abot-world-0-5b-lf\b|^abot-5b$",
    "ABot-World 5B. Its weights are reported to be Apache-2.0.",
    "abot",
    base=SHORT_NAMES["abot-5b"],
)
UNDISTILLED = Published(
    r"lingbot-world-(base|v2-[\d.-]+b-(causal-pretrain|bid|bidirectional))\b|\b(low|high)-noise\b|^transformer-causal$",
    "An undistilled model, such as LingBot-World's base, pretrain and bidirectional ones,",
    refusal="it needs 40 to 70 guided steps. Use a few-step causal model, such as " + LINGBOT_BASE,
)
SELF_FORCING = Published(
    r"(^|/)self-forcing$|^self-forcing-dmd\b",
    "Self-Forcing, text to video.",
    "self-forcing",
    file="checkpoints/self_forcing_dmd.pt",
)
CAUSVID = Published(
    r"(^|/)causvid$",
    "CausVid",
    file="autoregressive_checkpoint/model.pt",
    refusal="it restarts from re-encoded frames every 81 frames, and its schedule is unconfirmed",
)
LONGLIVE = Published(
    r"(^|/)longlive-(1\.3b|base)\b",
    "LongLive",
    file="models/longlive_base.pt",
    refusal="it needs its LoRA, and recomputes its window at a change of prompt",
)
KREA = Published(
    r"(^|/)krea-realtime-video\b",
    "Krea Realtime",
    file="krea-realtime-video-14b.safetensors",
    refusal="it recomputes its context from re-encoded frames before every chunk",
)
PUBLISHED = (LINGBOT_2, LINGBOT_1, ABOT_IRIS, ABOT, UNDISTILLED, SELF_FORCING, CAUSVID, LONGLIVE, KREA)


def by_name(aliases: Iterable[PurePath]) -> Published | None:
    """The model's own name decides before those of its parts, and what was typed before where a link leads."""
    for path in aliases:
        for name in reversed([*own_names(path)]):
            key = re.sub(r"[_ ]+", "-", name.lower())
            for model in PUBLISHED:
                if re.search(model.pattern, key) or (model.file and path.match(model.file)):
                    return model
    return None
