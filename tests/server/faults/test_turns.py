"""The scheduling policy by itself, where times can be exact."""

from concurrent.futures import Future

from worldreel.server.schedule.admission import Place
from worldreel.server.schedule.turns import CLIP_PATIENCE_S, Seat, choose

NOW = 100.0


def seat(due_in=None, waited=0.0, asking=True):
    due = None if due_in is None else lambda: NOW + due_in
    place = Place("stream" if due else "clip")
    return Seat(place, None, due, cost_s=0.5, asked_at=NOW - waited, turn=Future() if asking else None)


def test_a_clip_runs_only_if_every_stream_can_still_be_on_time():
    clip, relaxed, urgent = seat(waited=1), seat(due_in=2), seat(due_in=0.9)
    assert choose([clip, relaxed], NOW, NOW) is clip
    assert choose([clip, relaxed, urgent], NOW, NOW) is urgent
    assert choose([clip, seat(due_in=0.9, asking=False)], NOW, NOW) is None


def test_a_stream_that_waits_for_its_viewer_holds_nobody_up():
    clip = seat()
    assert choose([clip, seat(due_in=-1, asking=False)], NOW, NOW) is clip


def test_clips_share_one_chunk_in_each_spell_of_patience():
    late, older, newer = seat(due_in=-1), seat(waited=CLIP_PATIENCE_S + 2), seat(waited=CLIP_PATIENCE_S + 1)
    assert choose([late, newer, older], NOW, 0) is older
    assert choose([late, newer], NOW, NOW) is late
