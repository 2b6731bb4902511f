"""Clips over HTTP."""

import io
import json

import av
import httpx
import numpy as np
import openai
import pytest
from PIL import Image

from tests.harness import GOLDEN, IMAGE, IMAGE_URL, QUICK, wait_for

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's, about OpenAI's own service

SYNC = "/v1/videos/sync"
SHORT = {"prompt": "a lake", "size": "96x64", "num_frames": 9, "seed": 1}
CAMERA = {name: (GOLDEN / "path" / f"{name}.npy").read_bytes() for name in ("poses", "intrinsics")}


@pytest.fixture(scope="module")
def videos(plain):
    with openai.OpenAI(base_url=f"{plain.url}/v1", api_key="unused", max_retries=0) as client:
        yield client.videos


def mp4(response):
    assert (response.status_code, response.headers["content-type"]) == (200, "video/mp4"), response.text
    return response.content


def frames_and_rate(data):
    with av.open(io.BytesIO(data)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return np.stack(frames), container.streams.video[0].average_rate


def error_of(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]


def test_a_clips_life_through_the_sdk(plain, videos):
    fields = {"prompt": "a lake", "input_reference": IMAGE, "size": "96x64"}
    created = videos.create(**fields, model=str(QUICK), seconds="1", extra_body={"fps": 24})
    assert (created.object, created.seconds, created.prompt) == ("video", "1", "a lake")
    assert created.status in ("queued", "in_progress") and isinstance(created.seed, int)
    polled = videos.with_raw_response.retrieve(created.id)
    assert int(polled.headers["openai-poll-after-ms"]) > 0
    video = videos.poll(created.id)
    assert (video.status, video.progress) == ("completed", 100)
    assert video.created_at <= video.completed_at < video.expires_at
    frames, rate = frames_and_rate(videos.download_content(video.id).read())
    assert (frames.shape, rate) == ((24, 64, 96, 3), 24)  # three chunks, trimmed
    picture = Image.open(io.BytesIO(videos.download_content(video.id, variant="thumbnail").read()))
    assert picture.format == "WEBP" and np.abs(np.array(picture) - frames[0].astype(int)).mean() < 8
    with pytest.raises(openai.BadRequestError) as refused:
        videos.download_content(video.id, variant="spritesheet")
    assert refused.value.param == "variant"
    head = plain.http.head(video.content_url)
    assert (head.status_code, head.headers["content-length"], head.content) == (200, str(video.bytes), b"")

    deleted = videos.delete(video.id)
    assert (deleted.id, deleted.deleted, deleted.object) == (video.id, True, "video.deleted")
    for call in (videos.retrieve, videos.download_content, videos.delete):
        with pytest.raises(openai.NotFoundError) as missing:
            call(video.id)
        assert missing.value.code == "not_found" and missing.value.request_id


def test_the_sdk_pages_through_the_list_in_both_orders(plain, videos):
    made = [plain.post_clip(size="16x16", num_frames=1).json()["id"] for _ in range(3)]
    assert [video.id for video in videos.list(limit=2)][:3] == made[::-1]
    assert [video.id for video in videos.list(limit=1, order="asc", after=made[0])] == made[1:]
    page = plain.http.get("/v1/videos?limit=2").json()
    assert (page["object"], page["first_id"], page["last_id"], page["has_more"]) == ("list", made[2], made[1], True)
    for name in made:
        videos.delete(name)


def test_the_sdks_flattened_fields(plain, videos):
    script = [[["w"], [], ["w", "a"]]]
    body = {"input_reference": {"image_url": IMAGE_URL}, "seed": 1}
    fields = {"prompt": "a lake", "size": "96x64"}
    extra = {"extra_params": {"camera_action_script": json.dumps(script)}}
    video = videos.create_and_poll(**fields, extra_body=body | extra)
    assert videos.download_content(video.id).read() == mp4(plain.post_clip(SYNC, num_frames=9, actions="w,-,wa"))
    with pytest.raises(openai.BadRequestError, match="JSON text") as refused:
        videos.create(**fields, extra_body=body | {"extra_params": {"camera_action_script": script}})
    assert "camera_action_script" in refused.value.param


def test_the_sdks_other_methods_are_refused_in_its_envelope(videos):
    for call in (lambda: videos.remix("video_1", prompt="x"), lambda: videos.edit(prompt="x", video=b"x")):
        with pytest.raises(openai.APIStatusError) as refused:
            call()
        assert refused.value.code == "not_found" and "cannot remix or edit" in refused.value.message


def test_the_sdk_retrieves_the_model_by_any_of_its_names(plain):
    with openai.OpenAI(base_url=f"{plain.url}/v1", api_key="unused", max_retries=0) as client:
        (model,) = client.models.list()
        assert client.models.retrieve(model.id) == client.models.retrieve("alias/two") == model
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("sora-2")
    assert plain.http.get("/v1/model_info").json() == {"model_path": model.id}


def test_sessions_are_listed_newest_first(plain):
    made = [plain.post_clip(SYNC, size="16x16", num_frames=1).headers["x-session-id"] for _ in range(2)]
    wait_for(lambda: plain.http.get("/v1/sessions?limit=1").json()["last_id"] == made[1])
    page = plain.http.get(f"/v1/sessions?limit=1&after={made[1]}").json()
    assert [(found["id"], found["size"], found["chunks"]) for found in page["data"]] == [(made[0], "16x16", 1)]


def test_every_way_to_send_a_request_gives_the_same_clip(plain):
    expected, post = mp4(plain.post_clip(SYNC, **SHORT)), plain.http.post
    sized = SHORT | {"size": None, "width": 96, "height": 64, "num_frames": None, "seconds": 0.5625}
    fixed = {"num_inference_steps": 4, "guidance_scale": 1, "flow_shift": 5, "n": 1, "negative_prompt": ""}
    for response in (
        post(SYNC, json=SHORT | fixed | {"image_reference": {"image_url": IMAGE_URL}}),
        post(SYNC, json=sized | {"input_reference": {"image_url": IMAGE_URL}}),
        post(SYNC, data=SHORT | {"reference_url": IMAGE_URL, "actions": ""}),
        post(SYNC, data=SHORT | {"image_reference": json.dumps({"image_url": IMAGE_URL}), "extra_body": "{}"}),
    ):
        assert mp4(response) == expected
    assert mp4(plain.post_clip(SYNC, **SHORT | {"seed": 2})) != expected


def test_sync_reports_in_headers_and_keeps_nothing(plain):
    response = plain.post_clip(SYNC, seed=None, num_frames=2, actions="w*9")
    headers = response.headers
    assert len(frames_and_rate(mp4(response))[0]) == 2
    assert (headers["x-model"], headers["x-size"]) == (plain.http.get("/v1/models").json()["data"][0]["id"], "96x64")
    assert float(headers["x-inference-time-s"]) > 0 and float(headers["x-peak-memory-mb"]) > 0
    assert json.loads(headers["x-stage-durations"])["denoise"] > 0
    assert len(json.loads(headers["x-intrinsics"])) == 4 and headers["x-camera"] == "null"
    assert "only the first 2" in json.loads(headers["x-warnings"])[0]
    assert mp4(plain.post_clip(SYNC, seed=headers["x-seed"], num_frames=2, actions="w*9")) == response.content
    assert plain.http.get(f"/v1/videos/{headers['x-session-id']}").status_code == 404


def test_uploaded_poses_move_the_camera_as_the_same_files_on_the_server_do(locked):
    uploaded = mp4(locked.post_clip(SYNC, CAMERA))
    assert uploaded == mp4(locked.post_clip(SYNC, extra_params=json.dumps({"action_path": "path"})))
    assert uploaded != mp4(locked.post_clip(SYNC))


@pytest.mark.parametrize(
    ("fields", "files", "param"),
    [
        ({"prompt": None}, {}, "prompt"),
        ({"prompt": " "}, {}, "prompt"),
        ({"prompt": "x" * 16_001}, {}, "prompt"),
        ({"model": "sora-2"}, {}, "model"),
        ({"size": "100x64"}, {}, "size"),
        ({"size": "176x96"}, {}, "size"),
        ({"width": 96}, {}, "height"),
        ({"width": 64, "height": 96}, {}, "size"),
        ({"num_frames": 0}, {}, "num_frames"),
        ({"num_frames": 46}, {}, "num_frames"),
        ({"num_frames": None, "actions": "w*13"}, {}, "num_frames"),
        ({"num_frames": None, "seconds": 3}, {}, "seconds"),
        ({"fps": 121}, {}, "fps"),
        ({"seed": -1}, {}, "seed"),
        ({"seed": 2**63}, {}, "seed"),
        ({"num_inference_steps": 8}, {}, "num_inference_steps"),
        ({"guidance_scale": 5}, {}, "guidance_scale"),
        ({"flow_shift": 300}, {}, "flow_shift"),
        ({"negative_prompt": "blur"}, {}, "negative_prompt"),
        ({"n": 2}, {}, "n"),
        ({"sede": 1}, {}, "sede"),
        ({"actions": "q*3"}, {}, "actions"),
        ({"actions": "w*100001"}, {}, "actions"),
        ({"extra_params": "{"}, {}, "extra_params"),
        ({"extra_params": '{"camera": 1}'}, {}, "extra_params.camera"),
        ({"extra_params": '{"camera_action_script": [[["w"]]]}'}, {}, "extra_params.camera_action_script"),
        ({"reference_url": IMAGE_URL}, {}, "reference_url"),
        ({"poses": "poses.npy"}, {}, "poses"),
        ({"actions": "w"}, CAMERA, "poses"),
        ({}, CAMERA | {"poses": b"0 0 0"}, "poses"),
        ({}, {"input_reference": IMAGE[:500]}, "input_reference"),
        ({}, {"mask": IMAGE}, "mask"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field(plain, fields, files, param):
    error = error_of(plain.post_clip(files=files, **fields))
    assert (error["param"], error["code"], error["type"]) == (param, "invalid_request", "invalid_request_error")
    assert error["message"].startswith(f"{param}: ")


def test_bodies_that_are_not_what_they_claim(plain):
    def post(content, kind):
        return plain.http.post("/v1/videos", content=content, headers={"content-type": kind})

    whole = httpx.Request("POST", plain.url, data=SHORT, files={"input_reference": IMAGE})
    assert "cut short" in error_of(post(whole.read()[:-200], whole.headers["content-type"]))["message"]
    form = "application/x-www-form-urlencoded"
    assert "application/json" in error_of(post(json.dumps(SHORT), form), 415)["message"]
    assert "UTF-8" in error_of(post(b"prompt=caf%E9", form))["message"]
    assert "twice" in error_of(post(b"prompt=a&prompt=b", form))["message"]
    assert error_of(post(IMAGE, "image/png"), 415)["code"] == "unsupported_media_type"
    zipped = plain.http.post("/v1/videos", json=SHORT, headers={"content-encoding": "gzip"})
    assert "uncompressed" in error_of(zipped, 415)["message"]
    assert error_of(post("[]", "application/json"))["param"] == "body"


def test_text_that_curl_sends_unescaped_is_read_as_utf8(plain):
    body = "prompt=café 湖&num_frames=1&size=16x16&" + str(httpx.QueryParams(reference_url=IMAGE_URL))
    headers = {"content-type": "application/x-www-form-urlencoded"}
    assert plain.http.post("/v1/videos", content=body.encode(), headers=headers).json()["prompt"] == "café 湖"


def test_text_that_is_not_utf8_is_refused_as_such_in_every_encoding(plain):
    def part(data, label=None):
        return plain.post_clip(prompt=None, size="16x16", num_frames=1, files={"prompt": (None, data, label)})

    def body(content, kind="application/json"):
        return plain.http.post("/v1/videos", content=content, headers={"content-type": kind})

    lake = '{"prompt": "湖泊"}'.encode("gbk")
    for response in (
        part("湖泊".encode("gbk")),
        part("café".encode("latin-1"), "text/plain; charset=latin-1"),
        part("a lake".encode("utf-16-le"), "text/plain; charset=utf-16le"),  # which is valid UTF-8 too
        body(lake),
        body(lake.ljust(2**21)),
        body(b"prompt=%BA%FE", "application/x-www-form-urlencoded"),
    ):
        assert "UTF-8" in error_of(response)["message"]
    assert part("\ufeff湖泊".encode()).json()["prompt"] == "湖泊"
    assert part(b"a lake", "text/plain; charset=ISO-8859-1").json()["prompt"] == "a lake"


def test_requests_at_the_limits_are_served(plain):
    response = plain.post_clip(SYNC, prompt="x " * 8000, size="96x160", num_frames=45, fps=120, seed=2**63 - 1)
    frames, rate = frames_and_rate(mp4(response))
    assert (frames.shape, rate) == ((45, 160, 96, 3), 120)


def test_limits_on_what_is_sent(plain, locked):
    for name, mebibytes in (("input_reference", 64), ("poses", 16)):
        error = error_of(plain.post_clip(files={name: bytes(mebibytes * 2**20 + 1)}), 413)
        assert (error["code"], error["param"]) == ("too_large", name)
    Image.new("1", (11_000, 11_000)).save(huge := io.BytesIO(), "PNG")
    assert "120,000,000" in error_of(plain.post_clip(files={"input_reference": huge.getvalue()}))["message"]
    assert "4096" in error_of(locked.post_clip(size="4112x16"))["message"]
    assert "1,000,000" in error_of(plain.http.post(SYNC, json={"user": [0] * 1_000_001}))["message"]
    assert "32" in error_of(plain.post_clip(extra_params='{"a":' * 33 + "1" + "}" * 33))["message"]
    assert error_of(plain.http.get("/v1/videos?limit=101"))["param"] == "limit"
