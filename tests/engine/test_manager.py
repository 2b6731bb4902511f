"""The manager on real ranks: its states under any order of events, and what a program cannot break."""

import itertools
import math
import os
import random
import signal
import threading
import time
from contextlib import closing

import numpy as np
import psutil
import pytest

import worldreel
from tests.harness import IMAGE, QUICK, wait_for
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.driver.events import ChunkMade, FramesDecoded, RanksLost, State, StateChanged
from worldreel.engine.driver.manager import Manager
from worldreel.engine.driver.session import Session
from worldreel.engine.inputs.controls import Event, Move, hold
from worldreel.engine.inputs.image import read_image
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.engine.inputs.request import Request, make_request
from worldreel.engine.ledger.store import Ledger

SLOTS = 2
START = {"prompt": "a lake", "size": "16x16", "chunk_frames": 1, "sink": 1, "window": 3, "steps": 1}
NEXT_STATES = {
    State.QUEUED: {State.RESTORING, State.ENDED},
    State.RESTORING: {State.RUNNING, State.PARKED, State.ENDED},
    State.RUNNING: {State.RESTORING, State.PARKED, State.ENDED},
    State.PARKED: {State.QUEUED, State.ENDED},
    State.ENDED: set(),
}


@pytest.fixture(scope="module")
def manager(tmp_path_factory):
    config = EngineConfig(model=str(QUICK), device="cpu", max_streams=SLOTS)
    with closing(Ledger(tmp_path_factory.mktemp("manager"), 100)) as ledger:
        manager = Manager(config, find_model(config), ledger)
        manager.start()
        yield manager
        manager.stop()
        manager.stopped.result()


def rank_pid(manager):
    return wait_for(lambda: manager.trouble is None and manager.ranks and manager.ranks.pids)[0]


def kill_rank(manager):
    os.kill(pid := rank_pid(manager), signal.SIGKILL)
    return pid


def new_request(manager, **fields):
    return make_request(manager.spec, manager.config.largest, image=read_image(IMAGE), endless=True, **START | fields)


class Player:
    """A subscriber that keeps every event."""

    def __init__(self, manager, request, **terms):
        self.manager, self.session, self.events = manager, Session(request), []
        self.first, self.asked = self.session.made, 0
        manager.submit(self.session, self.events.append, **terms)

    def got(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def ended(self):
        return self.session.state is State.ENDED

    @property
    def waiting(self):
        return len(self.got(ChunkMade)) < self.asked and not self.ended

    def ask(self):
        if not self.waiting:
            self.asked += 1
            self.manager.ask(self.session)

    def take(self, count):
        for _ in range(count):
            self.ask()
            until(lambda: not self.waiting)
        return [chunk.frames().tobytes() for chunk in self.got(ChunkMade)]


def until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def check_history(player):
    states = [State.PARKED, *(event.state for event in player.got(StateChanged))]
    assert all(after in NEXT_STATES[before] for before, after in itertools.pairwise(states)), states
    assert player.events[-1] == StateChanged(State.ENDED) and player.session.error is None
    chunks, parts = player.got(ChunkMade), player.got(FramesDecoded)
    assert [chunk.index for chunk in chunks] == list(range(player.first, player.first + len(chunks)))
    assert [part.chunk for part in parts] == list(range(player.first, player.first + len(parts)))
    assert not any(part.frames.flags.writeable or part.pose.flags.writeable for part in parts)


def check_against_a_replay(player):
    """Whatever befell it, its frames are those of one unbroken run on its inputs."""
    walk, frames = player.session.walk.cut(), [chunk.frames().tobytes() for chunk in player.got(ChunkMade)]
    walk.states.clear()
    replay = Player(player.manager, Request(walk.origin, walk.prompt, None, walk=walk))
    assert replay.take(player.first + len(frames))[player.first :] == frames
    player.manager.end(replay.session)


@pytest.mark.parametrize(
    ("seed", "faults"),
    [(0, 1), (1, 0), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(2, 0), (3, 2), (4, 2)])],
)
def test_in_any_order_of_events_every_session_ends_or_goes_on_and_no_slot_leaks_or_idles(manager, seed, faults):
    rng, players = random.Random(seed), []
    night = read_prompt(manager.spec, "night")
    rank_pid(manager)

    def add(request):
        terms = {
            "period_s": rng.choice([None, 0.25]),
            "group": rng.choice([None, "a", "b"]),
            "park_after_s": rng.choice([None, 0, 0.02, math.inf]),
            "ahead": rng.random() < 0.2,
            "parked": rng.random() < 0.2,
        }
        players.append(Player(manager, request, **terms))

    def settle():
        """Whoever has a slot is served, and whoever still waits then has every reason to."""

        def settled():
            waiting = [player.session for player in players if player.waiting]
            return manager.trouble is None and all(session.state is State.QUEUED for session in waiting)

        until(settled)
        until(lambda: not (manager.slots.queue and manager.slots.free))
        until(lambda: len(manager.slots) == sum(not player.ended for player in players))
        slots = list(manager.slots.holders.values())
        assert len(set(slots)) == len(slots) <= SLOTS

    fault_steps = rng.sample(range(20, 150), faults)
    for step in range(150):
        alive = [player for player in players if not player.ended]
        player, roll = rng.choice(alive or [None]), rng.random()
        if step in fault_steps:
            kill_rank(manager)
        if player is None or (roll < 0.08 and len(alive) < 5):
            add(new_request(manager, seed=step, frames=rng.choice([None, None, 1, 13])))
        elif roll < 0.14 and len(alive) < 5:
            add(player.session.request.fork(player.session.walk.cut()))
        elif roll < 0.2:
            manager.end(player.session)
        elif roll < 0.35:
            player.session.mailbox.put(Event("", 0, hold(rng.choice(["", "w", "al"])), rng.choice([None, night])))
        elif roll < 0.4:
            manager.allow_parking(player.session, 0)
        elif roll < 0.8:
            player.ask()
        elif roll < 0.9:
            time.sleep(rng.uniform(0, 0.01))
        else:
            settle()

    for player in players:
        manager.allow_parking(player.session, 0)
    for player in players:
        before = len(player.got(ChunkMade))
        assert len(player.take(1)) > before or player.ended or player.asked == before
    for player in players:
        manager.end(player.session)
    assert len(manager.slots) == 0 and manager.slots.free == list(range(SLOTS))
    assert sum(len(player.got(ChunkMade)) for player in players) >= 10
    for player in players:
        check_history(player)
        check_against_a_replay(player)


def test_a_failure_in_the_front_end_ends_one_session_and_spares_the_ranks(manager, caplog):
    def fail(*_):
        raise ZeroDivisionError

    pid, request = rank_pid(manager), new_request(manager, seed=1)
    bystander, broken = Player(manager, request), Player(manager, request)
    manager.subscribe(bystander.session, lambda event: isinstance(event, FramesDecoded) and fail())
    assert bystander.take(1) == broken.take(1)
    broken.session.mailbox.put(Event("", 0, Move(fail)))
    broken.take(1)
    assert broken.ended and isinstance(broken.session.error, ZeroDivisionError)
    assert len(bystander.take(1)) == 2 and rank_pid(manager) == pid and "a subscriber failed" in caplog.text
    manager.end(bystander.session)


@pytest.mark.slow
def test_a_clip_that_makes_progress_outlives_any_number_of_faults(manager):
    request = new_request(manager, seed=1, frames=4 * 6 * 25 - 3)
    unbroken = Player(manager, request).take(request.chunks)
    clip = Player(manager, request)

    def kill_in_its_own_turn(event):
        if isinstance(event, FramesDecoded) and event.chunk % 25 == 20:
            os.kill(manager.ranks.pids[0], signal.SIGKILL)

    manager.subscribe(clip.session, kill_in_its_own_turn)
    assert clip.take(request.chunks) == unbroken and len(clip.got(RanksLost)) == 6


@pytest.fixture(scope="module")
def engine(quick_engine):
    quick_engine.generate(image=IMAGE, frames=1, **START)  # which starts its rank
    return quick_engine


def children():
    return {process.pid for process in psutil.Process().children()}


def test_keys_may_be_held_from_another_thread(engine):
    ranks, stop = children(), threading.Event()
    with engine.stream(image=IMAGE, **START | {"chunk_frames": 3, "window": 6}) as stream:
        for _ in range(1500):  # more than may wait for a chunk
            stream.hold("s")

        def press():
            for keys in itertools.cycle(["w", "wl", "", "a"]):
                stream.hold(keys)
                if stop.wait(0.0001):
                    return stream.hold("w")

        (keyboard := threading.Thread(target=press)).start()
        try:
            assert [chunk.index for chunk in itertools.islice(stream, 20)] == list(range(20))
        finally:
            stop.set()
            keyboard.join()
        *_, last = itertools.islice(stream, 10)
    assert np.linalg.norm(np.diff(last.poses[:, :3, 3], axis=0), axis=1) == pytest.approx(0.05, 1e-3)
    assert children() == ranks


def test_a_chunks_ledger_is_the_callers_own(engine):
    ranks = children()
    with engine.stream(image=IMAGE, **START) as stream:
        for chunk in itertools.islice(stream, 5):
            assert chunk.ledger["nominal"]["dit"]
            chunk.ledger["reward"] = chunk.ledger["denoise_ms"] = np.float32(1)
            chunk.ledger["nominal"].clear()
            chunk.poses[:] = np.nan
        assert np.isfinite(next(stream).poses).all()
    assert chunk.ledger["reward"] == 1 and chunk.ledger["cache_write_ms"] > 0
    assert children() == ranks


def test_a_fork_takes_over_its_sources_only_slot_with_no_restore(engine):
    with engine.stream(image=IMAGE, **START) as source:
        source.step("w"), source.step("l")
        with source.fork() as fork:
            forked = fork.step("a")
            own = source.step("a")
    assert np.array_equal(forked.frames, own.frames)
    assert forked.ledger["restore"] is None and own.ledger["restore"] is None


@pytest.mark.slow
def test_a_forgotten_engine_ends_its_ranks(tmp_path):
    others = children()
    worldreel.Engine(QUICK, device="cpu", data_dir=tmp_path).generate(image=IMAGE, frames=1, **START)
    wait_for(lambda: children() <= others)
