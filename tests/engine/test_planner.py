import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from worldreel.cli import app
from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.ledger import planner
from worldreel.engine.ledger.peaks import CARDS, device_peaks, named_card
from worldreel.engine.ranks.startup import place_on_card
from worldreel.tools.doctor.machine import judge_memory
from worldreel.tools.forecast import forecast_report

ROOT = Path(__file__).parents[2]


def plan(gpu, model="random:14b", **options):
    return forecast_report(EngineConfig(model=model, **options), gpu)


def ask(*flags):
    result = CliRunner().invoke(app, ["ledger", "--predict", *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_cards_have_only_their_confirmed_peaks():
    assert device_peaks("NVIDIA A100-SXM4-80GB", None) == {"bf16": 312, "tf32": 156}
    assert device_peaks("NVIDIA GeForce RTX 5090", None) == {"bf16": 209.5, "fp8": 419}
    assert device_peaks("NVIDIA B200", None) == {"bf16": 2250}
    assert device_peaks("NVIDIA H100 PCIe", None)["bf16"] == 756
    assert device_peaks("NVIDIA GeForce RTX 4090 D", None) == {}


@pytest.mark.parametrize("typed", ["4090", "RTX 4090", "rtx4090", "NVIDIA GeForce RTX 4090 "])
def test_a_card_is_named_as_people_write_it(typed):
    assert named_card(typed) is CARDS["4090"]


@pytest.mark.parametrize(
    ("gpu", "options", "field"),
    [("3060", {}, "gpu"), ("a100", {"fp8_attention": True}, "fp8_attention"), ("h100", {"device": "cpu"}, "device")],
)
def test_what_cannot_be_planned_is_refused(gpu, options, field):
    with pytest.raises(InputError) as refusal:
        plan(gpu, **options)
    assert refusal.value.field == field


def test_the_published_model_is_planned_without_torch_or_the_hub():
    script = "import sys; sys.modules.update(torch=None); import worldreel.__main__"
    command = [sys.executable, "-c", script, "ledger", "--predict", "--gpu", "h100", "--ranks", "4", "--json"]
    report = json.loads(subprocess.check_output(command, cwd=ROOT, env={"HF_HUB_OFFLINE": "1"}))
    assert report["run"]["model"] == planner.LARGE and report["fits"] and report["suggestions"] == []
    assert report["memory_bytes_per_rank"]["text_encoder"] == pytest.approx(11.4e9, rel=0.01)
    assert report["projected_fps"] == pytest.approx(12000 / report["projected_chunk_ms"])


@pytest.mark.parametrize(
    ("gpu", "model", "ranks"), [("5090", "random:14b", 4), ("l40s", "random:14b", 2), ("4080", "random:1.3b", 1)]
)
def test_fast_meets_the_memory_goals_that_exact_misses(gpu, model, ranks):
    assert plan(gpu, model, ranks=ranks, precision="fast")["fits"]
    assert not plan(gpu, model, ranks=ranks)["fits"]


def test_the_text_encoder_is_reserved_before_slots_are_counted():
    auto, host = (plan("h100", ranks=4, text_encoder=where) for where in ("auto", "host"))
    assert "on the card" in auto["placement"] and "on the host" in host["placement"]
    assert 1 <= auto["streams"] < host["streams"]
    assert "on the host" in plan("h100")["placement"]
    assert "on the card" in plan("h100", text_encoder="device")["placement"]
    assert not plan("5090", ranks=4, precision="fast", text_encoder="device")["fits"]


@pytest.mark.parametrize("gpu", ["4090", "a100", "l40s", "h100"])
def test_each_suggested_command_does_what_it_says(gpu):
    suggestions = plan(gpu, planner.LARGE)["suggestions"]
    assert suggestions and all(suggestion["command"] in ask("--gpu", gpu) for suggestion in suggestions)
    for suggestion in suggestions:
        flags = shlex.split(suggestion["command"].replace("--max-size", "--size"))[2:]
        report = json.loads(ask("--gpu", gpu, "--json", *flags))
        assert report["fits"] and report["projected_fps"] == suggestion["projected_fps"]
        assert suggestion["aim"] != "For real time" or report["real_time_streams"]
        assert bool(suggestion["gives_up"]) != ("cards" in suggestion["aim"])


@pytest.mark.parametrize("gpu", ["5090", "h100"])
@pytest.mark.parametrize("options", [{}, {"ranks": 4, "precision": "fast"}, {"ranks": 4, "max_streams": 9}])
def test_a_start_and_the_doctor_say_what_the_planner_says(gpu, options):
    config, hardware = EngineConfig(model="random:14b", **options), planner.Hardware.of(CARDS[gpu])
    spec, report = planner.planned_model(config), forecast_report(config, gpu)
    finding = judge_memory(config, spec, hardware)
    commands = [suggestion["command"] for suggestion in report["suggestions"]]
    assert finding.ok == report["fits"] and all(command in finding.advice for command in commands)
    if report["fits"]:
        assert place_on_card(config, spec, hardware).slots == report["streams"]
    else:
        with pytest.raises(InputError, match=re.escape(commands[0])):
            place_on_card(config, spec, hardware)


def test_a_start_on_a_busy_card_says_so():
    config, busy = EngineConfig(model="random:14b"), planner.Hardware.of(CARDS["h100"])._replace(free=34 * 10**9)
    with pytest.raises(InputError, match="Something else holds about 50 GB"):
        place_on_card(config, planner.planned_model(config), busy)


def test_a_card_of_unknown_speed_still_gets_a_command_that_fits():
    config = EngineConfig(model="random:14b")
    (first, *_) = planner.suggest(planner.planned_model(config), config, planner.Hardware((8, 6), 24 * 10**9, None))
    assert first.aim == "To fit" and "random:1.3b" in first.command and first.projected_fps is None


def test_the_table_in_the_docs_is_the_planners():
    rows = re.findall(
        r"^\| (\d) x `(.+?)` \| (.+?) \|(.*?)\| (\d) \| ([\d.]+ to [\d.]+) \|$",
        (ROOT / "docs/hardware.md").read_text(),
        re.M,
    )
    assert len(rows) > 8
    for ranks, gpu, model, options, streams, fps in rows:
        flags = ["--gpu", gpu, "--ranks", ranks, "--model", f"random:{model}".lower(), *options.strip(" `").split()]
        report = json.loads(ask("--json", *flags))
        assert report["streams"] == int(streams), flags
        assert f"{report['slowest_fps']:.1f} to {report['projected_fps']:.1f}" == fps, flags
