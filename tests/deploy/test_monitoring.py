"""Prometheus, with the shipped configuration, scrapes a real server and answers the dashboard's queries."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import yaml

from tests.harness import QUICK, Server, wait_for

ROOT = Path(__file__).parents[2]
PROMETHEUS = ROOT / "deploy/prometheus"
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/worldreel.json").read_text())
RULES = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"][0]["rules"]
KEY = "the-key"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tool, tmp_path_factory):
    tool("prometheus")
    folder = tmp_path_factory.mktemp("monitored") / "data"
    with Server(folder, wait=False, model=QUICK, api_key=KEY, peak_tflops=0.1) as server:
        yield server


@pytest.fixture(scope="module")
def config(server, tmp_path_factory):
    """Only the address, the key's place and the pace differ from Compose's."""
    folder = shutil.copytree(PROMETHEUS, tmp_path_factory.mktemp("prometheus") / "etc")
    (folder / "worldreel_api_key").write_text(KEY)
    file = folder / "prometheus.yml"
    text = file.read_text().replace('worldreel:8000", "worldreel-2:8000', server.url.removeprefix("http://"))
    file.write_text(re.sub(r"interval: \w+", "interval: 500ms", text.replace("/run/secrets", str(folder))))
    return file


def use(server):
    """A clip, and a viewer who presses a key and reports having seen its effect."""
    assert server.post_clip("/v1/videos/sync").status_code == 200
    with server.stream() as viewer:
        viewer.chunk()
        viewer.hold("w", "forward")
        while "forward" not in viewer.chunk()["started_event_ids"]:
            pass
        viewer.chunk()
        viewer.send("session.playback", position_seconds=1000)
        viewer.send("session.ping")
        viewer.until("session.pong")


@pytest.fixture(scope="module")
def prometheus(tool, start, address, config, server):
    storage = f"--storage.tsdb.path={config.parent / 'data'}"
    start([tool("prometheus"), f"--config.file={config}", storage, f"--web.listen-address={address}"])
    with httpx.Client(base_url=f"http://{address}", transport=httpx.HTTPTransport(retries=7), timeout=30) as http:
        wait_for(lambda: http.get("/-/ready").is_success)
        server.wait_ready()
        for _ in range(2):  # a rate needs a series to exist, and then to grow
            use(server)
            scraped = f"timestamp(up == 1) and timestamp(worldreel_ready) > {time.time()}"
            wait_for(lambda scraped=scraped: ask(http, scraped), 30)
        yield http


def ask(prometheus, query):
    for variable, value in {"$instance": ".*", "$__rate_interval": "5m", "$__range": "30m"}.items():
        query = query.replace(variable, value)
    answer = prometheus.get("/api/v1/query", params={"query": query}).json()
    assert answer["status"] == "success", answer
    return answer["data"]["result"]


def test_every_dashboard_query_returns_numbers(prometheus):
    may_be_zero = {"Running", "Waiting", "Rank restarts in this range", "Late live chunks", "Slots and queue", "Faults"}
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            found = [float(series["value"][1]) for series in ask(prometheus, target["expr"])]
            assert found and all(map(math.isfinite, found)), (target["expr"], found)
            assert max(found) > 0 or panel["title"] in may_be_zero, target["expr"]
            named = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
            assert all(named <= series["metric"].keys() for series in ask(prometheus, target["expr"])), target


def test_the_autoscalers_query_finds_the_demand(prometheus, server):
    (rule,) = yaml.safe_load((ROOT / "deploy/kubernetes/prometheus-adapter.yaml").read_text())["rules"]["custom"]
    parts = {"GroupBy": "instance", "Series": rule["seriesQuery"].partition("{")[0], "LabelMatchers": 'job="worldreel"'}
    query = re.sub(r"<<\.(\w+)>>", lambda match: parts[match[1]], rule["metricsQuery"])
    with server.stream() as viewer:
        viewer.chunk()
        wait_for(lambda: float(ask(prometheus, query)[0]["value"][1]) > 0)


def test_every_series_that_an_alert_reads_is_scraped(prometheus):
    (group,) = prometheus.get("/api/v1/rules").json()["data"]["groups"]
    assert [(rule["name"], rule["health"]) for rule in group["rules"]] == [(rule["alert"], "ok") for rule in RULES]
    for rule in RULES:
        selectors = re.findall(r"\b(?:up|worldreel_\w+)(?:{.*?})?", rule["expr"])
        assert selectors and all(ask(prometheus, selector) for selector in selectors), rule["expr"]


def test_promtool_accepts_the_configuration_and_its_rules(tool, config):
    output = subprocess.check_output([tool("promtool"), "check", "config", config], text=True)
    assert f"{len(RULES)} rules found" in output


def test_each_alert_fires_on_its_own_fault(tool):
    cases = Path(__file__).with_name("alert_cases.yml")
    subprocess.run([tool("promtool"), "test", "rules", cases], check=True)
    assert set(re.findall(r'alertname="(\w+)"', cases.read_text())) == {rule["alert"] for rule in RULES}


def test_promtool_rejects_a_broken_rule(tool, tmp_path):
    (tmp_path / "alerts.yml").write_text((PROMETHEUS / "alerts.yml").read_text().replace("[1h]", ""))
    result = subprocess.run(
        [tool("promtool"), "check", "rules", tmp_path / "alerts.yml"], capture_output=True, text=True
    )
    assert result.returncode and "expected type range vector" in result.stderr


def test_the_manual_lists_every_series(server):
    served = set(re.findall(r"# TYPE worldreel_(?!process_)(\w+)", server.http.get("/metrics").text))
    section = (ROOT / "docs/monitoring.md").read_text().partition("\n## Metrics")[2].partition("\n#")[0]
    assert set(re.findall(r"^\| `worldreel_(\w+)`", section, re.MULTILINE)) == served


def test_the_image_health_check_passes_only_on_a_ready_server(server):
    _, *arguments = json.loads(re.search(r"HEALTHCHECK.*\n *CMD (.*)", (ROOT / "Dockerfile").read_text())[1])
    command, variables = [sys.executable, *arguments], os.environ | {"WORLDREEL_PORT": str(httpx.URL(server.url).port)}
    server.wait_ready()
    subprocess.run(command, env=variables, check=True)

    (killed,) = server.rank_pids()
    os.kill(killed, signal.SIGKILL)
    (successor,) = wait_for(lambda: set(server.rank_pids()) - {killed})
    os.kill(successor, signal.SIGSTOP)  # so that the server stays unready
    try:
        result = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert result.returncode == 1 and "503" in result.stderr
    finally:
        os.kill(successor, signal.SIGKILL)
