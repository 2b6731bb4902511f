"""The one retry rule, for clips and streams alike.

A rank fault in a session's own turn adds one to its blame, and each chunk that it makes takes a little off. So a
session that keeps bringing the ranks down is ended, and a long one outlives faults that are far apart.
"""

from worldreel.engine.driver.session import Session
from worldreel.engine.errors import RankError

MAX_ATTEMPTS = 5
FORGIVEN_AFTER_CHUNKS = 20


def count_fault(session: Session) -> None:
    session.blame += 1


def count_chunk(session: Session) -> None:
    session.blame = max(0.0, session.blame - 1 / FORGIVEN_AFTER_CHUNKS)


def out_of_attempts(session: Session) -> bool:
    return session.blame > MAX_ATTEMPTS - 1


def gave_up(cause: str) -> RankError:
    return RankError(f"gave up after {MAX_ATTEMPTS} attempts; the last ended when {cause}")
