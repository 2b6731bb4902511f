import json
import random

import numpy as np
import pytest

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import STEP, Rig
from worldreel.engine.inputs.keys import (
    KEYS,
    MAX_SCRIPT_FRAMES,
    amounts,
    held_keys,
    parse_actions,
    parse_chunk_script,
    parse_entry,
)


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
    ("text", "entries"),
    [
        ("l:0.25*2", ["l:0.25"] * 2),
        ("J : .50 + d", ["d+j:0.5"]),
        ("wd:2 x2 s:1", ["d:2+w:2", "d:2+w:2", "s"]),
        ("w:10*1s l*0.5s", ["w:10"] * 5 + ["l"] * 2),  # entry 0 takes no time
        ("-,w*0.4s,s*0.4s,a*0.2s", ["", "w", "w", "s", "a"]),  # rounding does not pile up
        ("w*2 s", ["w", "w", "s"]),
    ],
)
def test_amounts_and_seconds(text, entries):
    assert parse_actions(text) == entries
    assert [parse_entry(entry, "actions") for entry in entries] == entries


def test_seconds_follow_the_frame_rate_and_a_walk_has_no_entry_0():
    assert (len(parse_actions("w*2s", fps=24)), len(parse_actions("w*2s", from_image=False))) == (13, 8)


def test_an_orbit_keeps_its_distance_from_a_point_ahead():
    rig, positions = Rig(), []
    for entry in parse_actions("d+j:0.5*120"):
        rig.press(entry)
        positions.append(rig.pose[:3, 3] / STEP)
    centre = np.mean(positions, axis=0)
    np.testing.assert_allclose(np.linalg.norm(positions - centre, axis=1), 19.1, atol=0.01)
    np.testing.assert_allclose(rig.pose, np.eye(4), atol=1e-9)
    assert centre[2] > 19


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
        *[(text, "an amount follows") for text in ("w:", "w:0", "w:11", "w:-1", ":2", "w:1:2", "w:nan", "w:0,5")],
        ("w:0.5 l:0.5", "space is ambiguous"),
        ("w:0.5+w", "each key once"),
        ("w,l*0.1s", "shorter than one latent frame"),
        ("w*" + "9" * 400 + "s", "100,000 latent frames"),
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
        text = "".join(rng.choices("wwaaLs**,,-+x::. 019\n;'\0\x1c\u00b2\u0663\ud800", k=rng.randint(0, 6)))
        for parse, arguments in ((parse_actions, (text,)), (parse_chunk_script, (nested(3), 1, "script"))):
            try:
                entries = parse(*arguments)
            except InputError as error:
                str(error).encode()  # it must be possible to send the message
                outcomes.add((parse, "refused"))
            else:
                assert entries and all(set(amounts(entry)) <= set(KEYS) for entry in entries)
                assert [parse_entry(entry, "") for entry in entries] == entries
                outcomes.add((parse, "read"))
    assert len(outcomes) == 4
