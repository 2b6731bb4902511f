"""The cluster's HAProxy configuration in front of two real replicas, with a stand-in for the cluster's DNS."""

import os
import signal

import httpx
import numpy as np
import openai
import pytest

from tests.deploy.cluster import KEY, NAMES, replica_of, takers
from tests.harness import IMAGE, IMAGE_URL, Viewer, wait_for

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore:The Sora API")
def test_the_openai_sdk_finds_its_clips_again(router):
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key=KEY, max_retries=0) as client:
        options = {"prompt": "a lake", "size": "96x64", "input_reference": IMAGE, "extra_body": {"num_frames": 9}}
        ids = [client.videos.create(**options).id for _ in range(4)]
        assert set(map(replica_of, ids)) == set(NAMES)
        for name in ids:
            assert client.videos.poll(name).status == "completed"
            for _ in NAMES:  # taking turns would miss once
                assert client.videos.download_content(name).read()[4:8] == b"ftyp"
                assert router.http.get(f"/v1/sessions/{name}/ledger").json()["data"]
        for replica in NAMES:
            listed = [video.id for video in client.videos.list(order="asc", extra_query={"replica": replica})]
            assert listed == [name for name in ids if replica_of(name) == replica]
        assert all(client.videos.delete(name).deleted for name in ids)


def test_a_ticket_opens_a_socket_on_the_replica_that_issued_it(router):
    for replica in 2 * NAMES[:1] + 2 * NAMES[1:]:
        ticket = router.http.post("/v1/realtime/tickets", params={"replica": replica}).json()["ticket"]
        assert replica_of(ticket) == replica
        with router.connect(f"/v1/realtime/video?ticket={ticket}", additional_headers={}, origin=router.url) as socket:
            assert socket.response.status_code == 101


@pytest.mark.parametrize("client", ["program", "browser"])
def test_a_dropped_stream_resumes_on_its_replica(router, client):
    def connect(session=""):
        if client == "program":
            return router.connect(f"/v1/realtime/video?replica={replica_of(session)}")
        ticket = browser.post("/v1/realtime/tickets").json()["ticket"]  # as the player does, with its cookies
        return router.connect(f"/v1/realtime/video?ticket={ticket}", additional_headers={}, origin=router.url)

    fields = {"prompt": "a lake", "image_reference": {"image_url": IMAGE_URL}, "size": "96x64", "num_frames": 21}
    with httpx.Client(base_url=router.url, headers=router.headers, trust_env=False) as browser:
        with connect() as socket:
            viewer = Viewer(socket)
            viewer.send("session.start", **fields, seed=1, format="raw", resumable=True)
            first = viewer.chunk()
        for _ in NAMES:  # taking turns would miss once
            before = viewer.start
            with connect(before["session_id"]) as socket:
                viewer = Viewer(socket)
                viewer.send("session.resume", resume_token=before["resume_token"], last_generation_chunk_index=0)
                rest = viewer.chunks()
    assert np.array_equal(viewer.pixels([first, *rest]), router.frames())


def test_a_replica_without_ranks_gets_no_new_work_and_still_serves_its_clips(router, replicas):
    sick, well = NAMES
    job = router.finished_job(router.post_clip(f"/v1/videos?replica={sick}").json()["id"])
    content = f"/v1/videos/{job['id']}/content"
    video = router.http.get(content).content

    (killed,) = replicas[sick].rank_pids()
    os.kill(killed, signal.SIGKILL)
    (successor,) = wait_for(lambda: set(replicas[sick].rank_pids()) - {killed})
    os.kill(successor, signal.SIGSTOP)  # so that the replica stays unready
    try:
        wait_for(lambda: takers(router) == {well}, 30)
        assert [router.http.get(content).content for _ in NAMES] == [video, video]
        with_cookie = router.http.post("/v1/realtime/tickets", headers={"Cookie": f"worldreel_replica={sick}"})
        assert replica_of(with_cookie.json()["ticket"]) == well
    finally:
        os.kill(successor, signal.SIGKILL)

    replicas[sick].close()
    assert router.http.get(content).status_code == 503  # not another replica's 404: the clip will be back
    assert router.http.get("/v1/videos/video_1.elsewhere").status_code == 404
