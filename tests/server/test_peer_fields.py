"""Every field of SGLang 1.0.1's and vLLM-Omni 0.32.0rc1's requests is honoured, harmless or refused by name."""

import json

import pytest

from tests.harness import IMAGE, IMAGE_URL, QUICK
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.errors import InputError
from worldreel.server.config import ServerConfig
from worldreel.server.intake.params import VideoParams
from worldreel.server.routes.realtime_messages import Start
from worldreel.server.routes.sglang_messages import Init

SYNC = "/v1/videos/sync"
CLIP = {"prompt": "a lake", "size": "32x32", "num_frames": 1, "seed": 1}
# A value that asks for nothing, and one that asks for something that we lack.
FEATURES = {
    **dict.fromkeys(("n", "num_outputs_per_prompt", "guidance_scale", "guidance_scale_2", "true_cfg_scale"), (1, 2)),
    **dict.fromkeys(("enhance_prompt", "enable_teacache", "generate_sound", "profile"), (False, True)),
    **dict.fromkeys(("enable_frame_interpolation", "enable_upscaling", "profile_all_stages"), (False, True)),
    **dict.fromkeys(("video_path", "video_url", "output_path", "perf_dump_path", "x264_preset"), (None, "a")),
    **dict.fromkeys(("video_reference", "audio_reference", "lora", "diffusers_kwargs"), ({}, {"a": "b"})),
    "negative_prompt": ("", "blur"),
    "quality": ("lossless", "best"),
    "output_quality": ("default", "low"),
    "task_type": ("i2v", "V2V"),
    "max_sequence_length": (512, 64),
    "aspect_ratio": (None, "16:9"),
    "short_edge": (None, 480),
    "start_time_seconds": (0, 1.5),
    "boundary_ratio": (None, 0.9),
    "timeline_guides": ([], [{"frame_index": 0}]),
    "control_type": (None, "depth"),
    "model": ("alias/two", "sora-2"),
}
HARMLESS = {
    "user": "me",
    "generator_device": "cuda",
    "allow_dynamic_batching": True,
    "return_stage_metrics": True,
    "frame_interpolation_exp": 1,
    "frame_interpolation_scale": 1.0,
    "frame_interpolation_model_path": "a/b",
    "upscaling_model_path": "a/b",
    "upscaling_scale": 4,
    "num_profiled_timesteps": 5,
    "sound_duration": 2.0,
}
IDLE = HARMLESS | {name: values[0] for name, values in FEATURES.items()}


def test_values_that_ask_for_nothing_change_nothing(plain):
    expected = plain.http.post(SYNC, data=CLIP, files={"input_reference": IMAGE})
    as_text = {name: value if isinstance(value, str) else json.dumps(value) for name, value in IDLE.items()}
    form = {name: text for name, text in as_text.items() if text != "null"}
    reshaped = {"size": "", "seed": [1], "video_params": {"width": 32, "height": 32, "fps": 16.0}, "seconds": 4}
    for body in (
        {"json": CLIP | IDLE | {"input_reference": IMAGE_URL}},
        {"json": CLIP | reshaped | {"image_reference": [{"image_url": IMAGE_URL}]}},
        {"data": CLIP | form, "files": {"input_reference": IMAGE}},
        {"data": CLIP | {"seed": "", "extra_body": json.dumps(IDLE | {"seed": 1}), "input_reference": IMAGE_URL}},
    ):
        response = plain.http.post(SYNC, **body)
        assert (response.status_code, response.content) == (200, expected.content), response.text
    with plain.stream(size="32x32", num_frames=1, **IDLE) as viewer:
        viewer.chunks()
    assert not [warning for warning in viewer.start["warnings"] if "unknown" in warning]


@pytest.mark.parametrize("message", [VideoParams, Start, Init])
def test_a_feature_that_we_lack_is_refused_by_name_on_every_route(message):
    config = ServerConfig(model=str(QUICK))
    spec = find_model(config)
    cases = [({name: values[1]}, name) for name, values in FEATURES.items()]
    cases += [({"extra_body": {"guidance_scale": 5}}, "guidance_scale"), ({"seed": [1, 2]}, "seed")]
    cases += [({"image_reference": {"file_id": "a"}}, "image_reference.file_id")]
    cases += [({"video_params": {"num_frames": 2}}, "video_params.num_frames")]
    for fields, name in cases:
        with pytest.raises(InputError) as refused:
            message.checked(CLIP | fields).check_peer_fields(config, spec)
        assert refused.value.field == name
    lossless = message.checked(CLIP | {"quality": "lossless"})
    with pytest.raises(InputError, match="quality: "):
        lossless.check_peer_fields(ServerConfig(precision="fast"), spec)
