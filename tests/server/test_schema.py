"""The OpenAPI schema covers every route and describes what the routes really answer."""

import importlib
import re
import subprocess

import httpx
import jsonschema
import pytest

from tests.harness import IMAGE, IMAGE_URL, Server, wait_for
from worldreel.server.app import ROUTERS
from worldreel.server.intake.params import VideoParams

CLIP = {"prompt": "a lake", "size": "32x32", "num_frames": 1}


@pytest.fixture(scope="module")
def schema(locked):
    return locked.http.get("/openapi.json").json()


def check(schema, part, value):
    jsonschema.validate(value, part | {"components": schema["components"]})


def test_every_route_and_field_is_in_the_schema_once(plain, schema):
    routes = [route for router in ROUTERS for route in router.routes if getattr(route, "include_in_schema", False)]
    operations = {(method, path): found for path, item in schema["paths"].items() for method, found in item.items()}
    assert {(method.lower(), route.path_format) for route in routes for method in route.methods} < set(operations)
    assert len({operation["operationId"] for operation in operations.values()}) == len(operations)
    assert set(re.findall(r"#/components/schemas/([\w-]+)", str(schema))) == set(schema["components"]["schemas"])
    for (method, path), operation in operations.items():
        assert ("security" in operation) == (path not in ("/", "/watch", "/health", "/ready")) and operation[
            "description"
        ]
        assert "422" not in operation["responses"], (method, path)
    for name in ("VideoParams", "VideoParamsForm", "VideoParamsMultipart"):
        assert set(schema["components"]["schemas"][name]["properties"]) >= set(VideoParams.model_fields)
    assert "'security'" not in str(plain.http.get("/openapi.json").json())


def test_answers_are_what_the_schema_says(locked, schema):
    body = CLIP | {"input_reference": {"image_url": IMAGE_URL}}
    check(schema, {"$ref": "#/components/schemas/VideoParams"}, body)
    video = locked.finished_job(locked.http.post("/v1/videos", json=body).json()["id"])["id"]
    model, seen = locked.http.get("/v1/models").json()["data"][0]["id"], set()
    sends = [{"json": body}, {"data": CLIP, "files": {"input_reference": IMAGE}}, {"json": {}}, {"content": b"x"}]
    sends += [{"json": {"walk": "none"}}]
    sends += [{"params": {"limit": "x", "variant": "thumbnail"}}, {"headers": {"range": "bytes=1-2"}}]
    sends += [{"headers": {"origin": "null"}}, {"headers": {"authorization": "wrong"}}]
    operations = [(method, path, found) for path, item in schema["paths"].items() for method, found in item.items()]
    for method, path, operation in sorted(operations, key=lambda found: found[0] == "delete"):
        for url in {re.sub("{.*}", name, path) for name in (model if "model" in path else video, "none")}:
            for options in sends:
                response = locked.http.request(method, url, **options)
                described = operation["responses"][str(response.status_code)]
                seen.add(response.status_code)
                assert all(header in response.headers for header in described.get("headers", ())), (method, url)
                if method != "head":
                    kind = response.headers["content-type"].partition(";")[0]
                    content = described["content"][kind]
                    if kind == "application/json":
                        check(schema, content["schema"], response.json())
    assert seen >= {200, 206, 400, 401, 403, 404, 415}
    for job in locked.http.get("/v1/videos").json()["data"]:
        locked.http.delete(f"/v1/videos/{job['id']}")


def test_the_page_shows_every_route_and_fetches_nothing(locked, schema):
    assert httpx.get(f"{locked.url}/docs").status_code == 401
    page = locked.http.get("/docs")
    assert all(path in page.text for path in schema["paths"]) and "num_frames" in page.text
    assert "default-src 'none'" in page.headers["content-security-policy"]
    anchors = {f"#{name}" for name in re.findall(r'id="([^"]*)"', page.text)}
    assert set(re.findall(r'(?:href|src)="([^"]*)"', page.text)) - anchors == {"openapi.json"}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The demo needs no image, so that random requests can be valid."""
    options = {"model": "demo", "max_size": "16x16", "max_frames": 90, "api_key": "open-sesame"}
    with Server(folder := tmp_path_factory.mktemp("demo"), **options) as server:
        (folder / "openapi.json").write_bytes(server.http.get("/openapi.json").content)
        yield server


def run_tool(server, *command):
    result = subprocess.run(command, cwd=server.folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.long
def test_schemathesis_finds_no_500_and_no_answer_outside_the_schema(demo):
    video = demo.finished_job(demo.http.post("/v1/videos", json=CLIP | {"size": "16x16"}).json()["id"])["id"]
    known = {"video_id": video, "session_id": video, "model_id": "demo", "name": "1-noon.png"}
    lines = [f'"path.{name}" = "{value}"' for name, value in known.items()]
    lines += ["[[operations]]", 'include-method = "DELETE"', 'parameters = { "path.video_id" = "none" }']
    (demo.folder / "schemathesis.toml").write_text("\n".join(["[parameters]", *lines]))
    kinds = ("status_code", "content_type", "response_headers", "response_schema")
    checks = ",".join(["not_a_server_error", "ignored_auth", *(f"{kind}_conformance" for kind in kinds)])
    options = [f"--url={demo.url}", "--header=Authorization: Bearer open-sesame", f"--checks={checks}"]
    run_tool(demo, "schemathesis", "run", "openapi.json", *options, "--max-examples=15", "--seed=1")
    assert demo.metric("requests_total", outcome="completed") > 1 and "Traceback" not in demo.log


@pytest.mark.slow
def test_a_generated_client_makes_a_clip(demo, monkeypatch):
    run_tool(demo, "openapi-python-client", "generate", "--path=openapi.json", "--output-path=made", "--meta=none")
    monkeypatch.syspath_prepend(demo.folder)
    made, models = importlib.import_module("made"), importlib.import_module("made.models")
    create, retrieve, download = (
        importlib.import_module(f"made.api.videos.{name}")
        for name in ("create_video", "retrieve_video", "download_content")
    )
    upload = importlib.import_module("made.types").File(IMAGE, "image.png")
    with made.AuthenticatedClient(demo.url, token="open-sesame") as client:
        for body in (
            models.VideoParams(prompt="a lake", num_frames=9),
            models.VideoParamsMultipart(prompt="a lake", actions="w*3", input_reference=upload),
        ):
            name = create.sync(client=client, body=body).id
            wait_for(lambda name=name: retrieve.sync(name, client=client).status == "completed")
            assert download.sync_detailed(name, client=client).content[4:8] == b"ftyp"
