"""The warning for a prompt that means nothing to the demo."""

import pytest

from tests.harness import QUICK
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.engine.inputs.request import make_request
from worldreel.engine.shapes import Size

DEMO = find_model(EngineConfig(model="demo"))


@pytest.mark.parametrize("text", ["a castle by the sea", "城", "?", "a knight"])
def test_a_prompt_with_no_known_word_is_told_what_to_try(text):
    (warning,) = read_prompt(DEMO, text).warnings
    assert "noon, sunset, night, snow" in warning and "lingbot-1.3b" in warning


@pytest.mark.parametrize("text", [*DEMO.prompt_words, *DEMO.events, "A castle at DUSK.", DEMO.default_prompt])
def test_a_look_a_synonym_or_the_models_own_prompt_gets_no_warning(text):
    assert read_prompt(DEMO, text).warnings == ()


def test_a_known_word_does_not_count_if_it_is_cut_off():
    cut, unknown = read_prompt(DEMO, "hills " * 600 + "at night").warnings
    assert "was cut" in cut and "knows no word" in unknown


def test_a_request_is_warned_once_however_many_of_its_prompts_are_unknown():
    request = make_request(DEMO, Size(96, 64), prompt="a castle", prompts=["1s:a dragon", "2s:night"])
    assert request.warnings == read_prompt(DEMO, "a castle").warnings


def test_a_model_that_lists_no_words_takes_any_prompt():
    assert read_prompt(find_model(EngineConfig(model=str(QUICK))), "城").warnings == ()
