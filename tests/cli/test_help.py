"""`--help`, as it looks in a terminal of 80 columns."""

import re

import pytest
from typer.testing import CliRunner

from worldreel.cli import app
from worldreel.server.config import ServerConfig

COMMANDS = "|serve|generate|ledger|bench|doctor|rank|weights|weights inspect|weights extract|latents|latents encode"


def help_of(command):
    result = CliRunner().invoke(app, [*command.split(), "--help"], terminal_width=78)  # a margin of 2 is always left
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("command", COMMANDS.split("|"))
def test_nothing_is_cut_short(command):
    for line in help_of(command).splitlines()[1:]:
        assert len(line) <= 80 and not line.endswith(("...", "\u2026")), line


def test_serve_starts_with_the_common_options_and_shows_every_description_whole():
    text = help_of("serve")
    assert re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)[:3] == ["--model", "--host", "--port"]
    for name, field in ServerConfig.model_fields.items():
        assert "".join(field.description.split()) in "".join(text.split()), name


@pytest.mark.parametrize(("device", "said"), [("mps", "On a Mac, give cpu"), ("gpu", "must be auto, cpu, cuda, or")])
def test_a_device_that_we_lack_is_refused_in_a_sentence(device, said):
    error = CliRunner().invoke(app, ["serve", "--device", device]).exception
    assert error.field == "device" and said in str(error)
