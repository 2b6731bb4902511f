"""Streams share a runtime, and must not notice each other."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import QUICK
from tests.in_process import Case, Rollout
from worldreel.engine import presets

FIRST = {"size": "48x32", "seed": 1, "actions": "w*12,l*12"}
CHUNKS = 7  # the last one rolls the window
OTHERS = [
    FIRST | {"seed": 2, "prompt": "the old castle"},  # the same keys, so it shares the camera table
    {"size": "32x48", "seed": 3, "actions": "w*24"},  # as many tokens, other rays
    {"size": "64x48", "seed": 4},  # too large for the buffers that the first one leaves
]


def fresh_runtime():
    return Case("path").runtime(model=QUICK)


def alone(runtime, fields):
    rollout = Rollout(runtime, **fields)
    frames = np.concatenate([rollout.step() for _ in range(CHUNKS)])
    runtime.close(0)
    return frames


@pytest.fixture(scope="module")
def first_alone():
    return alone(fresh_runtime(), FIRST)


@pytest.mark.parametrize("other", [OTHERS[0], *(pytest.param(other, marks=pytest.mark.slow) for other in OTHERS[1:])])
def test_interleaved_streams_and_reused_slots_equal_fresh_ones(other, first_alone):
    fresh = [first_alone, alone(fresh_runtime(), other)]
    runtime = fresh_runtime()
    rollouts = [Rollout(runtime, slot, **fields) for slot, fields in enumerate((FIRST, other))]
    chunks = [[rollout.step() for rollout in rollouts] for _ in range(CHUNKS)]
    for slot in range(2):
        assert np.array_equal(np.concatenate([pair[slot] for pair in chunks]), fresh[slot])
        runtime.close(slot)
    assert np.array_equal(alone(runtime, other), fresh[1])
    assert np.array_equal(alone(runtime, FIRST), fresh[0])


def test_a_slot_full_of_nan_is_as_good_as_new(first_alone):
    runtime = fresh_runtime()
    rollout = Rollout(runtime, **FIRST)
    rollout.stream.image.fill_(float("nan"))
    for _ in range(7):
        rollout.step()
        assert not rollout.decoded.finite
    runtime.close(0)
    assert np.array_equal(alone(runtime, FIRST), first_alone)


def test_held_keys_reuse_the_camera_results():
    rollout = Rollout(fresh_runtime(), size="32x32", actions="wl*9,w,a,w,d*3")
    computed = []
    for _ in range(7):
        rollout.step()
        computed.append(rollout.decoded.work.camera_frames)
    assert computed == [2, 0, 0, 2, 1, 1, 0]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(1, 5), st.integers(0, 9), st.integers(0, 12))
def test_the_ring_holds_the_sink_and_the_latest_frames(frames, sink, spare):
    window = sink + frames + spare
    preset, ring = presets.override(presets.named("default"), sink, window, frames, None), {}
    for chunk in range(40):
        end = (chunk + 1) * frames
        ring |= {preset.ring_slot(frame): frame for frame in range(end - frames, end)}
        seen = sorted(ring[slot] for slot in range(preset.visible_frames(chunk)))
        assert seen == [frame for frame in range(end) if frame < sink or frame >= end - (window - sink)]
