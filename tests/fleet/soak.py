"""Players and clips behind a balancer, while replicas are killed, frozen and rolled, and both services restart."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

from tests.fleet.player import Player
from tests.fleet.replicas import frozen
from tests.harness import IMAGE_URL, wait_for
from tests.server.faults.helpers import SIZE, download, sync_clip
from tests.services import PASSWORD, SECRET_KEY
from worldreel.engine.inputs.walk_file import read_walk

WORLD = {"prompt": "a lake", "image_reference": {"image_url": IMAGE_URL}, "size": SIZE}
CLIP_FRAMES = 9 + 12 * 7
PATIENCE_S = 240

# PostgreSQL itself notes which replica writes a session's input, and at which epoch.
AUDIT = """
    CREATE TABLE writes (session_id text, epoch integer, writer text);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO writes SELECT id, epoch, current_setting('application_name') FROM sessions
        WHERE id = to_jsonb(NEW) ->> TG_ARGV[0];
        RETURN NULL;
    END $$;
    CREATE TRIGGER note AFTER UPDATE OF controls ON sessions FOR EACH ROW EXECUTE FUNCTION note('id');
    CREATE TRIGGER note AFTER INSERT ON inputs FOR EACH ROW EXECUTE FUNCTION note('session_id');
"""


class Soak:
    def __init__(self, fleet, players):
        self.fleet, self.clips = fleet, []
        self.players = [Player(fleet.front, seed=seed, **WORLD) for seed in range(players)]
        self._enough, self._playing = threading.Event(), []

    def run(self, rounds):
        """Raises `AssertionError` if anything was lost."""
        self.fleet.query(AUDIT)
        faults = self.kill, self.restart_database, self.freeze, self.restart_store, self.roll
        with ThreadPoolExecutor(len(self.players)) as threads:
            self._playing = [threads.submit(player.play, self._enough.is_set) for player in self.players]
            try:
                for fault in faults * rounds:
                    self._wait_until_all_play()
                    self.clips += [wait_for(self._submit, PATIENCE_S) for _ in range(2)]
                    fault()
                self._wait_until_all_play()
                self._enough.set()
                for playing in self._playing:
                    playing.result(PATIENCE_S)
            finally:
                for player in self.players:
                    player.gives_up = True
        self._check()

    def kill(self):
        victim = self._busy_replica()
        victim.close()
        self.fleet.start(self.fleet.replicas.index(victim))

    def freeze(self):
        with frozen(victim := self._busy_replica()):
            self._wait_until_all_play()
            wait_for(lambda: not self.fleet.query("SELECT id FROM replicas WHERE url = %s", victim.url), PATIENCE_S)
        wait_for(lambda: self.fleet.query("SELECT id FROM replicas WHERE url = %s", victim.url), PATIENCE_S)

    def roll(self):
        for place, replica in enumerate(self.fleet.replicas):
            replica.process.terminate()
            assert replica.process.wait(PATIENCE_S / 2) == 0  # long before its --drain-timeout
            self.fleet.start(place)

    def restart_database(self):
        self._restart(self.fleet.postgresql)

    def restart_store(self):
        self._restart(self.fleet.s3)

    def _restart(self, service):
        service.stop()
        try:
            self._wait_until_all_play()
        finally:
            service.start()

    def _busy_replica(self):
        return wait_for(lambda: self.fleet.owner(self.players[0].start["session_id"]))

    def _wait_until_all_play(self):
        before = [player.chunks for player in self.players]

        def all_play():
            for playing in self._playing:
                assert not playing.done(), playing.result()
            return all(player.chunks >= chunks + 3 for player, chunks in zip(self.players, before, strict=True))

        wait_for(all_play, PATIENCE_S, "every player's next chunks")

    def _submit(self):
        with suppress(httpx.TransportError):
            response = self.fleet.front.post_clip(size=SIZE, num_frames=CLIP_FRAMES)
            assert response.status_code in (200, 429, 502, 503, 504), response.text
            return response.is_success and response.json()["id"]

    def _check(self):
        replica = self.fleet.replicas[0]
        expected = sync_clip(replica, CLIP_FRAMES)
        assert all(download(replica, job_id) == expected for job_id in self.clips)
        for player in self.players:
            walk = read_walk(io.BytesIO(replica.http.get(f"/v1/sessions/{player.start['session_id']}/walk").content))
            prompts = dict.fromkeys(inputs.prompt.text for inputs in walk.inputs.values())
            assert list(prompts) == [WORLD["prompt"], *player.prompts]
            assert b"".join(player.frames) == _unbroken(replica, walk, player.chunks)
        writers = self.fleet.query("SELECT count(DISTINCT writer) FROM writes GROUP BY session_id, epoch")
        assert set(writers) == {(1,)}
        assert not any(text in self.fleet.logs for text in ("Traceback", PASSWORD, SECRET_KEY))


def _unbroken(replica, walk, chunks):
    """The frames of a new stream that gets the same input, and meets no fault."""
    frames = []
    with replica.stream(**WORLD, seed=walk.origin.seed, lockstep=True) as viewer:
        for chunk in range(chunks):
            inputs = walk.inputs[chunk]
            viewer.send("session.step", motions=inputs.motions.tolist(), prompt=inputs.prompt.text)
            frames.append(viewer.chunk()["data"])
    return b"".join(frames)
