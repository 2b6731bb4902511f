import json
import random

import pytest

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.keys import KEYS, MAX_SCRIPT_FRAMES, held_keys, parse_actions, parse_chunk_script


@pytest.mark.parametrize(
    "text",
    [
        "w*2,wl*3,-*2",
        "w,w,lw,wl*2,-,-",
        " W * 2 , WL *3 ,\t- * 02 , ",
        "w*2\r\nwl*3\r\n\r\n-*2\r\n",
        "w*2,\n  wl*3,\n  -*2,\n",
        "w*2; wl*3; -*2;",
        "w*2 wl*3 -*2",
        "w x2, w+l x 3, -x2",
        "'w*2,wl*3,-*2'",
        "\ufeff\u201cw\u00d72,\u00a0w + l*3, \u2013*2\u201d",
        "\uff57\uff0a\uff12\uff0cwl*3\uff0c-*2",
    ],
)
def test_a_script_as_people_type_it(text):
    assert parse_actions(text) == ["w", "w", "lw", "lw", "lw", "", ""]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" ,\n", "empty"),
        ("w,q*2", r"entry 2 \('q\*2'\): 'q' is not a key"),
        ("w,,s", "entry 2 .* no keys"),
        ("*3", "no keys"),
        ("w l*3", "space is ambiguous"),
        ("www", "each key once"),
        ("w-", "'-' is not a key"),
        ("w*0", "1 or more"),
        *[(text, "whole number") for text in ("w*", "w6", "6*w", "w*-1", "w*1.5", "w*2*3", "w*1 000")],
        ("w*1,000", "entry 2"),
        ("w*100001", "100,000 latent frames"),
        ("w*60000,s*60000", "100,000 latent frames"),
        pytest.param("w*" + "9" * 10_000, "100,000 latent frames", id="long count"),
        pytest.param("w," * 1_000_001, "characters", id="long text"),
    ],
)
def test_a_bad_script_is_refused_with_the_cause(text, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        parse_actions(text, "camera")
    assert refusal.value.field == "camera"


def test_the_longest_script():
    assert parse_actions(f"w*{MAX_SCRIPT_FRAMES}") == ["w"] * MAX_SCRIPT_FRAMES


@pytest.mark.parametrize(("value", "entry"), [([], ""), ("", ""), ("-", ""), (["W", "l", "w"], "lw"), ("Wa", "aw")])
def test_held_keys(value, entry):
    assert held_keys(value, "actions") == entry


@pytest.mark.parametrize("value", [None, 3, {"w": True}, [1], [["w"]], [""], ["wa"], ["ArrowUp"], "w,a"])
def test_held_keys_refuses_anything_else(value):
    with pytest.raises(InputError, match=r"^actions: "):
        held_keys(value, "actions")


def test_a_chunk_script_parsed_or_as_text():
    script = [[["w"], ["W", "a"], ["w"]], [["a"], [], []]]
    for value in (script, json.dumps(script)):
        assert parse_chunk_script(value, 3, "script") == ["w", "aw", "w", "a", "", ""]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([], "one or more chunks"),
        ({"a": 1}, "one or more chunks"),
        ("[[['w']]]", "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ([[["w"], ["w"]]], "chunk 0 must hold 3 lists"),
        ([["w", "a", "l"]], "chunk 0, frame 0: expected a list"),
        ([[[], [], []], [[], [], ["x"]]], "chunk 1, frame 2: 'x' is not a key"),
        ([[[], [], []]] * 40_000, "100,000 latent frames"),
    ],
)
def test_a_bad_chunk_script_is_refused_with_the_cause(value, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        parse_chunk_script(value, 3, "script")
    assert refusal.value.field == "script"


def test_random_input_gives_canonical_entries_or_an_input_error():
    rng = random.Random(0)

    def nested(depth):
        if depth == 0 or rng.random() < 0.1:
            return rng.choice([*"wasdWL", "", "\u0130", "\ud800", None, 1.5, {}])
        return [nested(depth - 1) for _ in range(rng.choice([0, 1, 1, 1, 2]))]

    outcomes = set()
    for _ in range(2000):
        text = "".join(rng.choices("wwaaLs**,,-+x 019\n;'\0\x1c\u00b2\u0663\ud800", k=rng.randint(0, 6)))
        for parse, arguments in ((parse_actions, (text,)), (parse_chunk_script, (nested(3), 1, "script"))):
            try:
                entries = parse(*arguments)
            except InputError as error:
                str(error).encode()  # it must be possible to send the message
                outcomes.add((parse, "refused"))
            else:
                assert entries and all(entry == "".join(sorted(set(entry) & set(KEYS))) for entry in entries)
                outcomes.add((parse, "read"))
    assert len(outcomes) == 4
