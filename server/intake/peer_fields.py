"""Fields that stock clients send and this server has no use for. Each is accepted only at a value that asks nothing."""

from typing import Any

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.errors import InputError
from worldreel.server.config import ServerConfig
from worldreel.server.intake.message import Integer, Message, Number

IN_FORCE = {
    "guidance_scale": 1,
    "negative_prompt": "",
    "n": 1,
    "quality": "default",
    "output_compression": None,
    "x264_preset": None,
}


class PeerFields(Message):
    model: str | None = None
    user: str | None = None  # a label for the client's own records
    guidance_scale: Number | None = None
    negative_prompt: str | None = None
    n: Integer | None = None
    quality: str | None = None
    output_compression: Any = None
    x264_preset: str | None = None

    def check_peer_fields(self, config: ServerConfig, spec: ModelSpec) -> None:
        if self.model is not None and not spec.answers_to(self.model):
            raise InputError(f"can only be {spec.name!r} here (see --model)", "model")
        for name, in_force in IN_FORCE.items():
            if getattr(self, name) not in (None, in_force):
                raise InputError(
                    "is not supported" if in_force in (None, "") else f"can only be {in_force!r} here", name
                )
