"""`worldreel rank`: ranks on other machines."""

from typing import Annotated

import typer

from worldreel.engine.link.keeper import keep_rank
from worldreel.server.web.logs import relayed_stderr


def rank(
    rank_address: Annotated[str, typer.Option(envvar="WORLDREEL_RANK_ADDRESS", help="The front end's HOST:PORT.")],
    rank_secret: Annotated[str | None, typer.Option(envvar="WORLDREEL_RANK_SECRET", help="Shared with it.")] = None,
) -> None:
    """Run under torchrun, as one rank of a server that was given --rank-address."""
    with relayed_stderr():
        keep_rank(rank_address, rank_secret)
