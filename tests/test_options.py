"""Every request option reaches every interface from its one declaration. No rank runs here."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
from typer.main import get_command

from tests.cameras import POSES
from tests.harness import GOLDEN, QUICK
from worldreel.arguments import fork_fields, image_array, request_fields, to_request
from worldreel.cli import app
from worldreel.commands.options import flag_name
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.checkpoints.upscaler import UpscalerFile
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.options import FILE_OPTIONS, FORK_OPTIONS, OPTIONS, WIRE_NAMES, FileKind, RequestOptions
from worldreel.engine.inputs.request import Request
from worldreel.engine.inputs.trajectory import load_trajectory
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.inputs.walk_file import load_walk
from worldreel.server.config import ServerConfig
from worldreel.server.intake.params import VideoParams
from worldreel.server.intake.sources import Sources
from worldreel.server.routes.realtime_messages import Start
from worldreel.server.routes.sglang_messages import Init
from worldreel.server.routes.videos import CLIP_BODY
from worldreel.tools.batch.lines import Line
from worldreel.tools.batch.records import Setup, describe_clip

PICTURE, WALK = GOLDEN / "image.png", GOLDEN.parent / "data/format-1.walk"
CONFIG = ServerConfig(model=str(QUICK))
SPEC = replace(find_model(CONFIG), upscaler=UpscalerFile(None, "", width=8, depth=1, scale=4))

# A value for each option, other than its default. They need not go together.
EXAMPLES = {
    "sink": 3,
    "window": 12,
    "chunk_frames": 2,
    "shift": 2.5,
    "steps": 2,
    "prompt": "un lac gel\u00e9",
    "prompts": ["0.5s:night", "2s:dawn"],
    "image": PICTURE,
    "fit": "pad",
    "references": [PICTURE] * 5,
    "size": "32x16",
    "upscale": 2,
    "frames": 45,
    "seconds": 2.5,
    "fps": 24,
    "seed": 0,
    "actions": "w*3,l:0.5",
    "trajectory": GOLDEN / "path",
    "speed": 0.5,
    "scale": 2.0,
    "fov": 60.0,
    "walk": WALK,
    "replay": WALK,
    "at": 1,
}
PLAIN = {name: value for name, value in EXAMPLES.items() if name not in FILE_OPTIONS}
CHECKED = RequestOptions.checked(**PLAIN)
SENT_AS_FIELDS = {name: value for name, value in EXAMPLES.items() if name != "image"}


def new_request(**keywords):
    return to_request(SPEC, CONFIG.largest, {"prompt": "a lake", "image": PICTURE, "size": "32x32"} | keywords, False)


def assert_arrived(name, value):
    """That `value` is the option's example, as a server or a batch has read it."""
    if FILE_OPTIONS.get(name) is FileKind.IMAGES:
        np.testing.assert_array_equal(value, [image_array(picture) for picture in EXAMPLES[name]])
    elif FILE_OPTIONS.get(name) is FileKind.TRAJECTORY:
        np.testing.assert_allclose(value.poses, load_trajectory(EXAMPLES[name]).poses, atol=1e-9)
    elif FILE_OPTIONS.get(name) is FileKind.WALK:
        assert value.origin.seed == load_walk(EXAMPLES[name]).origin.seed
    else:
        assert value == getattr(CHECKED, name)


def test_each_option_has_an_example_that_is_not_its_default():
    assert EXAMPLES.keys() == OPTIONS.keys() and CHECKED.given().keys() == PLAIN.keys()


def test_each_is_a_flag():
    flags = []
    for name, value in EXAMPLES.items():
        flags += [f"--{flag_name(name).replace('_', '-')}={item}" for item in np.atleast_1d(value)]
    parsed = get_command(app).commands["generate"].make_context("generate", flags).params
    assert RequestOptions.checked(**{name: parsed[name] for name in PLAIN}) == CHECKED
    for name in FILE_OPTIONS:
        assert list(map(str, np.atleast_1d(parsed[name]))) == list(map(str, np.atleast_1d(EXAMPLES[name])))


@pytest.mark.parametrize("name", SENT_AS_FIELDS)
def test_each_goes_from_a_client_to_each_route(name):
    fields = request_fields({name: EXAMPLES[name]}, upload_walk=lambda path: f"id of {path.name}")
    as_form, as_json = {field: str(value) for field, value in fields.items()}, json.loads(json.dumps(fields))
    for params in (VideoParams.checked(as_form), *(message.checked(as_json) for message in (VideoParams, Start, Init))):
        assert not params.unknown()
        if FILE_OPTIONS.get(name) is FileKind.WALK:
            assert getattr(params, name) == f"id of {EXAMPLES[name].name}"
        else:
            assert_arrived(name, getattr(RequestOptions.checked(**params.options(Sources(CONFIG), {}, 3)), name))


def test_each_is_in_the_schema_of_each_kind_of_body():
    for body in ("VideoParams", "VideoParamsForm", "VideoParamsMultipart"):
        properties = CLIP_BODY["x-definitions"][body]["properties"]
        assert {WIRE_NAMES[name] for name in SENT_AS_FIELDS} | {"input_reference"} <= properties.keys()
        assert all(OPTIONS[name].description in properties[WIRE_NAMES[name]]["description"] for name in PLAIN)
    assert properties["speed"].items() >= {"exclusiveMinimum": 0, "maximum": 10}.items()


@pytest.mark.parametrize("name", SENT_AS_FIELDS)
def test_each_is_a_field_of_a_batch_and_is_in_its_record(name, tmp_path):
    options = Line(1, json.dumps({WIRE_NAMES[name]: EXAMPLES[name]}, default=str).encode(), tmp_path).options(3)
    assert_arrived(name, getattr(options, name))
    if name in PLAIN:
        record = json.loads(json.dumps(describe_clip(options, Setup({}, "832x480", 3, ""), load_walk(WALK))))
        assert record["options"][name] == CHECKED.given()[name]


def test_each_is_stored_with_its_request():
    accepted = replace(new_request(), options=CHECKED)
    np.savez(file := io.BytesIO(), **accepted.to_arrays())
    arrays = dict(np.load(io.BytesIO(file.getvalue())))
    assert Request.from_arrays(arrays, SPEC, Walk(accepted.origin), accepted.prompt, 81).options == CHECKED


def test_the_forks_of_an_engine_and_of_a_client_inherit_the_same():
    inherited = {name: CHECKED.given()[name] for name in FORK_OPTIONS}
    assert inherited.keys() >= {"fps", "speed"}
    source = replace(new_request(speed=0.5), options=CHECKED)
    fork = source.fork(Walk(source.origin))
    assert fork.options.given() == inherited and fork.course.speed == 0.5
    sent = VideoParams.checked(fork_fields(request_fields(PLAIN, str)))
    assert RequestOptions.checked(**sent.options(Sources(CONFIG), {}, 3)).given() == inherited


def test_keywords_may_be_numpy_values_or_none():
    request = new_request(seed=np.int64(3), size=np.array([32, 16]), speed=np.float32(0.5), fps=None, flow_shift=2)
    assert request.options.given() == {"prompt": "a lake", "seed": 3, "size": "32x16", "speed": 0.5, "shift": 2}
    with pytest.raises(TypeError, match="unexpected keyword argument 'sede'"):
        new_request(sede=1)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"frames": 0}, "frames: must be at least 1"),
        ({"fps": 121}, "fps: must be from 1 to 120"),
        ({"seed": -1}, "seed: must be between 0 and"),
        ({"references": [PICTURE]}, "references: must be 5 pictures"),
        ({"references": "missing.png"}, "references: cannot read missing.png"),
        ({"references": "none"}, "references: quick takes no reference pictures"),
        ({"trajectory": POSES, "actions": ["w"]}, "camera: give keys or a trajectory"),
    ],
)
def test_a_keyword_is_refused_by_its_own_name(keywords, message):
    with pytest.raises(InputError, match=f"^{message}"):
        new_request(**keywords)


@pytest.mark.parametrize(
    "fields",
    [
        {"num_frames": 0},
        {"num_frames": 10**10},
        {"num_inference_steps": 9},
        {"fps": True},
        {"references": ["a.png"] * 5},
        {"references": ["data:;base64,"] * 100},
    ],
)
def test_a_field_is_refused_by_its_name_in_the_api(fields):
    files = {"input_reference": PICTURE.read_bytes()}
    with pytest.raises(InputError) as refused:
        VideoParams.checked({"prompt": "a lake"} | fields).to_request(CONFIG, SPEC, files, "input_reference", True, {})
    assert [refused.value.field] == list(fields)
