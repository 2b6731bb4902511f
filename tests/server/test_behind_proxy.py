"""A server behind a proxy that removes a path prefix and ends TLS, with a log that a collector reads."""

import json

import pytest

from tests.harness import QUICK, Server
from tests.server.faults.helpers import submit, with_startup_code
from worldreel.engine.errors import InputError
from worldreel.server.config import ServerConfig

PREFIX = "/user/me/proxy/8000"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxied")
    talkative = with_startup_code(
        folder, "import os\nif 'RANK' in os.environ: print('a rank says \"hello\"', flush=True)"
    )
    options = {"root_path": f"{PREFIX}/", "log_format": "json", "api_key": "the-key"}
    with Server(folder / "data", model=QUICK, prefix=talkative, **options) as server:
        yield server


def test_addresses_keep_the_prefix(server):
    content_url = server.finished_job(submit(server))["content_url"]
    assert content_url.startswith(f"{PREFIX}/v1/videos/")
    assert server.http.get(content_url.removeprefix(PREFIX), headers={"Authorization": ""}).status_code == 200
    assert server.http.get("/v1/videos/?limit=1").headers["location"] == f"{PREFIX}/v1/videos?limit=1"
    assert server.http.get("/openapi.json").json()["servers"] == [{"url": PREFIX}]


@pytest.mark.parametrize(("host", "status"), [("hub.test", 200), ("hub.test:443", 200), ("hub.test:80", 403)])
def test_the_proxys_own_pages_are_trusted(server, host, status):
    headers = {"Origin": "https://hub.test", "Host": host}
    assert server.http.post("/v1/realtime/tickets", headers=headers).status_code == status


@pytest.mark.parametrize("prefix", ["worldreel", "//elsewhere.test", "https://hub.test/a", "/a?b"])
def test_a_prefix_that_is_no_path_is_refused(prefix):
    with pytest.raises(InputError, match="root_path: must be a path"):
        ServerConfig.checked(root_path=prefix)


def test_every_line_of_the_log_is_json(server):
    server.http.post("/v1/realtime/tickets", headers={"X-Request-Id": "find-me"})
    server.wait_for_log("find-me")
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert [line["level"] for line in lines if line.get("request_id") == "find-me"] == ["INFO"]
    assert 'a rank says "hello"' in [line["message"] for line in lines if line["logger"] == "worldreel.ranks"]
