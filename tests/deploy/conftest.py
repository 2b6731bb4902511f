import os
import shutil
import socket
import subprocess
import sysconfig

import pytest

from tests.deploy.cluster import replicas, router  # noqa: F401


@pytest.fixture(scope="session")
def tool():
    """Finds a program. Without it a test skips, except in CI."""

    def find(name):
        folders = [sysconfig.get_path("scripts"), os.environ["PATH"], "/usr/sbin"]
        if found := shutil.which(name, path=os.pathsep.join(folders)):
            return found
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{name} is not installed; .ci/run shows where it comes from")

    return find


@pytest.fixture(scope="module")
def start():
    """Runs a program until the module's tests are done."""
    processes = []
    yield lambda command, **options: processes.append(subprocess.Popen(command, **options))
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def address():
    """A free one on loopback. It stays bound, so that no other socket is given its port before a program listens."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"
