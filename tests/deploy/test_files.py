"""The Compose and Kubernetes files pass their validators, and agree with the server. No daemon or cluster is used."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from worldreel.server.config import ServerConfig

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
SECRETS = {"WORLDREEL_API_KEY": "the-key", "GRAFANA_PASSWORD": "the-password", "STORAGE_PASSWORD": "another-password"}
BOTH = ("compose.yaml", "compose.gpu.yaml")


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def broken(tmp_path, name, old, new):
    folder = shutil.copytree(DEPLOY, tmp_path / "deploy")
    (folder / name).write_text((folder / name).read_text().replace(old, new, 1))
    return folder


def options_of(variables):
    """What the server makes of the image's variables and these. It refuses a name or value that it does not know."""
    variables = dict(re.findall(r"(WORLDREEL_\w+)=(\S+)", (ROOT / "Dockerfile").read_text())) | variables
    ours = {name: value for name, value in variables.items() if name.startswith("WORLDREEL_")}
    return ServerConfig.checked(**{name.removeprefix("WORLDREEL_").lower(): value for name, value in ours.items()})


@pytest.fixture
def compose(tool, tmp_path):
    def render(*files, folder=DEPLOY, variables=SECRETS):
        flags = [f"--file={folder / file}" for file in files] + ["--profile=eight-gpus"]
        command = tool("docker-compose"), *flags, "--env-file=/dev/null", "config", "--format=json"
        return run(*command, env=variables | {"HOME": str(tmp_path)})

    return render


@pytest.mark.parametrize(("files", "model", "ranks"), [(BOTH[:1], "demo", 1), (BOTH, "14b", 4)])
def test_compose_is_valid(compose, files, model, ranks):
    result = compose(*files)
    assert (result.returncode, result.stderr) == (0, "")
    services = json.loads(result.stdout)["services"]
    database, bucket = services["database"]["environment"], services["bucket"]["environment"]
    for name in ("worldreel", "worldreel-2"):
        variables = services[name]["environment"]
        options = options_of({name: value for name, value in variables.items() if value})
        assert model in options.model and (options.ranks, options.api_key) == (ranks, "the-key")
        assert options.admit == "real-time"
        assert "//{POSTGRES_USER}:{POSTGRES_PASSWORD}@database/".format(**database) in variables["WORLDREEL_DATABASE"]
        assert bucket.items() < variables.items()
        minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", services[name]["stop_grace_period"]).groups()
        assert 60 * int(minutes) + int(seconds) > options.drain_timeout
        assert f" {name}:{options.port}\n" in (DEPLOY / "balancer/haproxy.cfg").read_text()
    assert services["worldreel"]["volumes"][0]["source"] != services["worldreel-2"]["volumes"][0]["source"]
    assert {name for name, service in services.items() if "ports" in service} == {"balancer", "prometheus", "grafana"}
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(Path(volume["source"]).is_dir() for volume in service["volumes"] if volume["type"] == "bind")


def test_haproxy_accepts_the_balancers_configuration(tool):
    subprocess.run([tool("haproxy"), "-c", "-dW", "-f", DEPLOY / "balancer/haproxy.cfg"], check=True)


@pytest.mark.parametrize("name", SECRETS)
def test_compose_has_no_default_secret(compose, name):
    result = compose("compose.yaml", variables=SECRETS | {name: ""})
    assert result.returncode and name in result.stderr


def test_compose_rejects_a_broken_file(compose, tmp_path):
    result = compose(*BOTH, folder=broken(tmp_path, "compose.gpu.yaml", "shm_size", "shmsize"))
    assert result.returncode and "shmsize" in result.stderr


def test_the_dashboard_reads_the_provisioned_source():
    (source,) = yaml.safe_load((DEPLOY / "grafana/provisioning/datasources/prometheus.yaml").read_text())["datasources"]
    dashboard = json.loads((DEPLOY / "grafana/dashboards/worldreel.json").read_text())
    assert {item["datasource"]["uid"] for item in dashboard["panels"] + dashboard["templating"]["list"]} == {
        source["uid"]
    }


def validate(tool, folder, tmp_path):
    rendered = tmp_path / "rendered.yaml"
    subprocess.run([tool("kustomize"), "build", folder, "--output", rendered], check=True)
    result = run(tool("kubernetes-validate"), "--strict", "--kubernetes-version=1.33", rendered)
    return result, list(yaml.safe_load_all(rendered.read_text()))


def valid_specs(tool, folder, tmp_path):
    result, objects = validate(tool, folder, tmp_path)
    assert result.returncode == 0 and result.stdout.count("passed for resource") == len(objects), result.stdout
    return {(item["kind"], item["metadata"]["name"]): item.get("spec") for item in objects}


def test_the_manifests_are_valid_and_fit_together(tool, tmp_path):
    specs = valid_specs(tool, DEPLOY / "kubernetes", tmp_path)
    replicas = specs["StatefulSet", "worldreel"]
    pod, (container,) = replicas["template"]["spec"], replicas["template"]["spec"]["containers"]
    options = options_of({variable["name"]: variable.get("value", "given") for variable in container["env"]})
    assert options.api_key and options.replica and options.admit == "real-time"
    assert options.ranks == container["resources"]["limits"]["nvidia.com/gpu"] == 4
    assert options.port == container["ports"][0]["containerPort"]
    assert options.advertise_url.endswith(f":{options.port}")
    assert options.drain_timeout < pod["terminationGracePeriodSeconds"]
    assert {str(options.data_dir), "/dev/shm"} < {mount["mountPath"] for mount in container["volumeMounts"]}
    assert pod["enableServiceLinks"] is False
    assert specs["Service", replicas["serviceName"]]["publishNotReadyAddresses"]
    assert specs["Service", "worldreel"]["selector"] == replicas["selector"]["matchLabels"]

    autoscaler = specs["HorizontalPodAutoscaler", "worldreel"]
    assert (autoscaler["scaleTargetRef"]["kind"], autoscaler["scaleTargetRef"]["name"]) == ("StatefulSet", "worldreel")
    assert "replicas" not in replicas  # or each `kubectl apply` would undo the autoscaler's count
    (rule,) = yaml.safe_load((DEPLOY / "kubernetes/prometheus-adapter.yaml").read_text())["rules"]["custom"]
    assert rule["seriesQuery"].startswith(autoscaler["metrics"][0]["pods"]["metric"]["name"] + "{")


def test_the_router_stands_before_replicas_that_share_nothing(tool, tmp_path):
    specs = valid_specs(tool, DEPLOY / "router", tmp_path)
    replicas, routers = specs["StatefulSet", "worldreel"], specs["Deployment", "worldreel-router"]
    (container,), (router,) = (each["template"]["spec"]["containers"] for each in (replicas, routers))
    assert "envFrom" not in container and ("HorizontalPodAutoscaler", "worldreel") not in specs
    assert specs["Service", "worldreel"]["selector"] == routers["selector"]["matchLabels"]
    domain = next(variable["value"] for variable in router["env"] if variable["name"] == "REPLICAS")
    assert domain.startswith(replicas["serviceName"] + ".")
    assert domain.endswith(f":{container['ports'][0]['containerPort']}")
    assert f"server worldreel-{replicas['replicas'] - 1} " in (DEPLOY / "router/haproxy.cfg").read_text()


def test_the_validator_rejects_a_broken_manifest(tool, tmp_path):
    folder = broken(tmp_path, "kubernetes/replicas.yaml", "startupProbe", "startUpProbe")
    result, _ = validate(tool, folder / "kubernetes", tmp_path)
    assert result.returncode and "startUpProbe" in result.stdout
