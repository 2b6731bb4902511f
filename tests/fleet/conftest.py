import os
import shutil

import pytest

from tests.services import PROGRAMS, S3, PostgreSQL


@pytest.fixture(scope="session")
def services():
    """PostgreSQL and an S3 server. Without their programs a test skips, except in CI."""
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{', '.join(missing)} must be installed; .ci/run shows where they come from")
    with PostgreSQL() as postgresql, S3() as s3:
        yield postgresql, s3
