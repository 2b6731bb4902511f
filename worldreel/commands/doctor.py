"""`worldreel doctor`: can this machine serve this model?"""

import typer

from worldreel.commands.options import with_options
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig

NOT_CHECKED = ("shift", "data_dir", "ledger_rows", "hang_timeout", "rank_address", "rank_secret")


@with_options(EngineConfig, without=NOT_CHECKED)
def doctor(config: EngineConfig) -> None:
    """Check devices, memory, kernels and collectives. Give the options that you mean to serve with."""
    spec = find_model(config, weights=False)
    from worldreel.tools.doctor.machine import examine

    healthy = True
    for finding in examine(config, spec):
        lines = [f"{finding.check}: {finding.detail}", *[finding.advice] * (not finding.ok)]
        print(f"{'ok' if finding.ok else 'FAIL':5}" + "\n".join(lines).replace("\n", "\n     "), flush=True)
        healthy &= finding.ok
    if not healthy:
        raise typer.Exit(1)
