"""Fields that only stock clients send. Those that ask for what we lack are accepted only at an idle value."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.checkpoints.upscaler import FACTORS
from worldreel.engine.errors import InputError
from worldreel.server.config import ServerConfig
from worldreel.server.intake.message import Integer, Message, Number
from worldreel.server.intake.unpack import parse_json

Label = Annotated[str, Field(max_length=16_000)]

# Features that we lack. They are named here because a stream would only warn of an unknown field.
UNSUPPORTED = {
    *("video_path", "video_url", "video_reference", "audio_reference", "start_time_seconds", "timeline_guides"),
    *("control_type", "aspect_ratio", "short_edge", "boundary_ratio", "lora", "diffusers_kwargs", "preview_interval"),
    *("output_compression", "x264_preset", "output_path", "perf_dump_path", "profile", "profile_all_stages"),
    *("enable_cache_dit", "cache_dit_params", "cfg_gate_step", "skip_softmax_params", "step_precision"),
    *("attention_backend_override", "ulysses_comm_quantization", "vae_decoder"),
}
FAITHFUL = ("exact", "lossless", "extra-high")  # qualities that allow nothing but rounding
SGLANG_UPSCALE = 4  # its default factor


def only(value: Any) -> Any:
    return Field(None, description=f"Accepted only as {value!r}.", json_schema_extra={"x-only": value})


def harmless(reason: str = "Its feature cannot be turned on, so it has no effect.") -> Any:
    return Field(None, description=reason)


class PeerFields(Message):
    model: str | None = Field(None, description="The id in /v1/models, or an alias.")
    quality: Literal["default", "standard", "high", "exact", "lossless", "extra-high"] | None = Field(
        None, description="The last three are refused by a server that trades accuracy for speed."
    )
    task_type: Label | None = Field(None, description="I2V, T2V or TI2V, whichever the model does.")
    n: Integer | None = only(1)
    num_outputs_per_prompt: Integer | None = only(1)
    guidance_scale: Number | None = only(1)
    guidance_scale_2: Number | None = only(1)
    true_cfg_scale: Number | None = only(1)
    negative_prompt: str | None = only("")
    max_sequence_length: Integer | None = only(512)
    output_quality: str | None = only("default")
    enhance_prompt: bool | None = only(False)
    enable_teacache: bool | None = only(False)
    enable_frame_interpolation: bool | None = only(False)
    enable_upscaling: bool | None = Field(None, description="SGLang's way to ask for `upscale`.")
    upscaling_scale: Integer | None = Field(None, description="The factor, with `enable_upscaling` (4).")
    upscaling_model_path: Label | None = Field(None, description="Refused with `enable_upscaling`: see --upscaler.")
    generate_sound: bool | None = only(False)
    user: Label | None = Field(None, description="Whose session and usage it is. A token's is its own user.")
    generator_device: Label | None = harmless("No effect: a seed gives the same noise on every device.")
    allow_dynamic_batching: bool | None = harmless("No effect: requests are never batched.")
    return_stage_metrics: bool | None = harmless("No effect: `stage_durations` is always returned.")
    frame_interpolation_exp: Integer | None = harmless()
    frame_interpolation_scale: Number | None = harmless()
    frame_interpolation_model_path: Label | None = harmless()
    sound_duration: Number | None = harmless()
    num_profiled_timesteps: Integer | None = harmless()

    @model_validator(mode="before")
    @classmethod
    def _in_our_shape(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = cls._lifted(given)
        for name in sorted(UNSUPPORTED & fields.keys() - cls.model_fields.keys()):
            if fields.pop(name) not in (None, False, "", [], {}, "false", "0", "null", "[]", "{}"):
                raise InputError("is not supported", name)
        for name in ("seed", "image_reference"):
            if isinstance(fields.get(name), list):
                if len(fields[name]) != 1:
                    raise InputError("this server takes exactly one", name)
                fields[name] = fields[name][0]
        if isinstance(fields.get("input_reference"), str):
            fields["input_reference"] = {"image_url": fields["input_reference"]}
        for name in ("input_reference", "image_reference"):
            if isinstance(fields.get(name), dict) and "file_id" in fields[name]:
                raise InputError("this server stores no files; send the image itself", f"{name}.file_id")
        return {name: value for name, value in fields.items() if (name, value) != ("size", "")}

    @classmethod
    def _lifted(cls, given: dict[str, Any]) -> dict[str, Any]:
        """SGLang's clients put any field in `extra_body` or `extra_params`, and vLLM-Omni's some in `video_params`."""
        fields, groups = dict(given), ("video_params", "extra_body", "extra_params")
        known = (cls.model_fields.keys() | UNSUPPORTED) - {*groups, "flow_shift"}  # which has a place in both
        for group in groups:
            inner = parse_json(text, group) if isinstance(text := fields.get(group), str) else text
            if isinstance(inner, dict):
                for name in inner.keys() & known:
                    if inner[name] is not None and fields.setdefault(name, inner[name]) != inner[name]:
                        raise InputError("disagrees with the same field outside it", f"{group}.{name}")
                fields[group] = {name: value for name, value in inner.items() if name not in known}
                if not fields[group]:
                    del fields[group]
        return fields

    @property
    def peer_upscale(self) -> int | None:
        """The factor that SGLang's fields ask for, if they do."""
        if not self.enable_upscaling:
            return None
        if self.upscaling_model_path:
            raise InputError("is not supported: the server's operator chooses it (--upscaler)", "upscaling_model_path")
        if self.upscaling_scale not in (None, *FACTORS):
            raise InputError("must be 1, 2 or 4", "upscaling_scale")
        return self.upscaling_scale or SGLANG_UPSCALE

    def check_peer_fields(self, config: ServerConfig, spec: ModelSpec) -> None:
        if self.model is not None and not config.serves(spec, self.model):
            raise InputError(f"can only be {spec.name!r} here (see --model and --model-aliases)", "model")
        lossy = config.precision_name != "exact" or config.fp16_decoder or spec.tiny_decoder is not None
        if lossy and self.quality in FAITHFUL:
            raise InputError(f"cannot be {self.quality!r}, since this server trades accuracy for speed", "quality")
        spec.check_upscale(self.peer_upscale or 1, "enable_upscaling")
        task = "I2V" if spec.dit.takes_image else "T2V"
        if self.task_type and self.task_type.strip().upper() not in (task, "TI2V"):
            raise InputError(f"can only be {task!r} here", "task_type")
        for name, field in PeerFields.model_fields.items():
            if isinstance(marks := field.json_schema_extra, dict):
                value = marks["x-only"]
                if getattr(self, name) not in (None, value):
                    raise InputError(f"can only be {value!r} here" if value else "is not supported", name)
