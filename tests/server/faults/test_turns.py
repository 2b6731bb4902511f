"""The real policy and pacers on a simulated clock, where times can be exact."""

import math
import random

import pytest

from worldreel.engine.driver.scheduler import CLIP_PATIENCE_S, Demand, Scheduler
from worldreel.server.live.pacing import MARGIN_S, Pacer, PacingOptions

FRAMES = 12
COMMIT = 0.15  # the part of a turn that comes after its frames
SEEDS = range(12)


class Request:
    """A stream if it has `fps`, and otherwise a clip. Its first `restoring` turns make no frames."""

    def __init__(self, cost, fps=None, arrives=0.0, chunks=math.inf, restoring=0, by_clock=True):
        self.cost, self.fps, self.arrives, self.by_clock = cost, fps, arrives, by_clock
        self.chunks, self.restoring = chunks, restoring
        self.starts, self.late = [], []
        self.wants = cost * fps / FRAMES if fps else 0

    def got(self, since, until):
        return self.cost * sum(since <= start < until for start in self.starts) / (until - since)


def simulate(requests, seconds, jitter=0.0, seed=0):
    now, noise = 1.0, random.Random(seed)
    scheduler = Scheduler(lambda: now)
    coming, running = sorted(requests, key=lambda request: request.arrives), {}

    def ask():
        """Returns the time until something next happens by itself."""
        while coming and coming[0].arrives <= now:
            request = coming.pop(0)
            demand = Demand(tokens=round(1000 * request.cost))
            if request.fps:
                request.pacer = Pacer(request.fps, request.by_clock, None, lambda: now)
                demand.period_s = FRAMES / request.fps
            running[demand] = request
        waits = [coming[0].arrives - now if coming else 1]
        for demand, request in running.items():
            demand.start_by = request.pacer.expected_start(FRAMES) if request.fps else None
        for demand, request in running.items():
            if not demand.asking:
                waits.append(request.pacer.delay(FRAMES, scheduler.lead_s(demand, running)) if request.fps else 0)
                demand.asking, demand.asked_at = waits[-1] <= 0, now
        return max(1e-4, min(wait for wait in waits if wait > 0))

    while now < seconds:
        wait = ask()
        if (demand := scheduler.start_turn(running)) is None:
            now += wait
            continue
        request, demand.asking = running[demand], False
        cost = request.cost * noise.uniform(1 - jitter, 1 + jitter)
        request.starts.append(now)
        now += (1 - COMMIT) * cost
        shown = len(request.starts) > request.restoring
        if request.fps and shown:
            request.pacer.making.add((1 - COMMIT) * cost)
            if (request.pacer.made(FRAMES) or 0) < 0:
                request.late.append(now)
        now += COMMIT * cost
        scheduler.end_turn(demand, cost if shown else None)
        if len(request.starts) == request.chunks:
            del running[demand]


def streams_that_want(total, rng, count, **options):
    weights = [rng.uniform(0.2, 1) for _ in range(count)]
    rates = [rng.choice([8, 16, 24, 30, 48]) for _ in weights]
    return [
        Request(total * weight / sum(weights) * FRAMES / fps, fps, rng.uniform(0, 20), **options)
        for weight, fps in zip(weights, rates, strict=True)
    ]


def some_clips(rng):
    return [Request(rng.uniform(0.05, 0.5), arrives=rng.uniform(0, 40), chunks=3) for _ in range(rng.randrange(4))]


def late_once_settled(stream):
    """A viewer starts with one chunk in hand, which may be less than a neighbour's turn takes."""
    return [at for at in stream.late if at > stream.starts[0] + 5]


@pytest.mark.parametrize("seed", SEEDS)
def test_if_all_streams_fit_none_is_late_and_every_clip_ends(seed):
    rng = random.Random(seed)
    streams = streams_that_want(rng.uniform(0.3, 0.88), rng, rng.randint(1, 4), by_clock=seed % 4 > 0)
    clips = some_clips(rng)
    simulate(streams + clips, 100, jitter=0.05, seed=seed)
    for stream in streams:
        assert not late_once_settled(stream) and stream.starts[0] < stream.arrives + 5
    assert all(len(clip.starts) == 3 for clip in clips)


@pytest.mark.parametrize("seed", SEEDS)
def test_if_they_do_not_fit_none_gets_less_than_its_share_and_every_clip_ends(seed):
    rng = random.Random(seed)
    streams, clips = streams_that_want(rng.uniform(1.1, 3), rng, rng.randint(2, 4)), some_clips(rng)
    simulate(streams + clips, 140, jitter=0.05, seed=seed)
    even = (0.9 if clips else 1) / len(streams)  # clips take up to 0.5 s in every 5.5
    for stream in streams:
        assert stream.got(40, 140) >= 0.95 * min(stream.wants, even)
        if stream.wants < 0.9 * even:
            assert not [at for at in stream.late if at > 40]
    assert all(len(clip.starts) == 3 for clip in clips)


def test_a_greedy_neighbour_does_not_make_a_viewer_late():
    viewer, greedy = Request(0.3, 16), Request(0.3, 30, arrives=5)
    simulate([viewer, greedy], 60)
    assert not viewer.late and greedy.got(10, 60) == pytest.approx(0.6, abs=0.02)


def test_a_first_turn_is_not_taken_to_be_free():
    viewer, clips = Request(0.21, 16), [Request(0.7, arrives=3 + 1.9 * i, chunks=1) for i in range(50)]
    simulate([viewer, *clips], 110)
    assert not viewer.late and all(clip.starts for clip in clips)


def test_a_restore_uses_only_the_time_that_live_streams_leave():
    viewer, restored = Request(0.3, 16), Request(0.1, 16, arrives=5, restoring=100, chunks=100)
    simulate([viewer, restored], 60)
    assert not viewer.late and restored.starts[-1] < 5 + 1.3 * 10 / (1 - viewer.wants)


def test_beside_a_late_stream_clips_share_one_turn_in_each_spell_of_patience():
    clips = [Request(0.5, arrives=3), Request(0.5, arrives=4)]
    simulate([Request(0.5, 120), *clips], 30)
    turns = sorted((start, index) for index, clip in enumerate(clips) for start in clip.starts)
    assert [index for _, index in turns] == [0, 1, 0, 1] and turns[0][0] >= 3 + CLIP_PATIENCE_S


def test_the_ranks_stay_free_for_a_stream_that_is_about_to_ask_but_not_for_one_that_waits_for_its_viewer():
    scheduler = Scheduler(lambda: 100)
    clip, stream = Demand(1, asking=True, asked_at=99), Demand(1, period_s=0.75)
    scheduler.end_turn(stream, 0.5)
    for stream.start_by, chosen in [(102, clip), (100.4, None), (99, clip)]:
        assert scheduler.start_turn([clip, stream]) is chosen


@pytest.mark.parametrize("speed", [0, 1e-6], ids=["paused", "creeping"])
def test_a_viewer_whose_deadline_keeps_moving_does_not_keep_the_ranks_idle(speed):
    now = 10.0
    scheduler, pacer = Scheduler(lambda: now), Pacer(1, False, PacingOptions(), lambda: now)
    viewer, other = Demand(1, period_s=12), Demand(1, period_s=0.75, asking=True)
    scheduler.end_turn(other, 3.0)  # longer than the 2.1 s of video that the viewer has in hand
    pacer.made(9)
    while True:
        pacer.played(6.9 + speed * now)
        assert pacer.delay(FRAMES, 0) is None
        viewer.start_by = pacer.expected_start(FRAMES)
        if scheduler.start_turn([viewer, other]) is other:
            break
        now += 0.05
        assert now < (12.2 if speed else 10.6)


@pytest.mark.parametrize(("jitter", "most_s"), [(0, 0.005), (0.2, 0.12)])
def test_a_chunk_starts_as_late_as_its_jitter_allows(jitter, most_s):
    viewer = Request(0.2, 16)
    simulate([viewer], 60, jitter)
    assert not viewer.late
    assert jitter * 0.17 <= viewer.pacer.making.high - 0.17 + 1e-9 < most_s


def test_just_in_time_follows_the_playhead_but_not_one_delayed_report():
    now = 10.0
    pacer = Pacer(16, False, PacingOptions(mode="just_in_time"), lambda: now)
    pacer.making.mean = 0.2
    pacer.made(16)
    for now, position_s, due in [(10.2, 0.1, 11.1), (10.4, 0.2, 11.1), (11.0, 0.2, 11.8)]:  # the last stands still
        pacer.played(position_s)
        assert now + pacer.delay(12, 0) == pytest.approx(due - 0.2 - MARGIN_S)
    pacer.made(12)
    assert pacer.delay(12, 0) is None
