"""Why torch sees no GPU on a machine that has one."""

import os
import subprocess

import torch

LEAST_DRIVER = {"12": 525, "13": 580}  # for each major version of CUDA


def unusable_cards() -> str | None:
    """For when CUDA has not started. None if there is no card to use, or the operator has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30)
    except OSError:
        return None
    except subprocess.TimeoutExpired:
        return "nvidia-smi does not answer, so the GPU's driver may be stuck"
    first = answer.stdout.strip().partition("\n")[0]
    if "mismatch" in first:
        return f"nvidia-smi says {first!r}, which a restart after a driver's update usually cures"
    name, _, driver = first.rpartition(", ")
    if answer.returncode or not name:
        return None
    found = f"this machine has an {name} with driver {driver}, but torch {torch.__version__}"
    if torch.version.cuda is None:
        return f"{found} is a build without CUDA"
    least = LEAST_DRIVER.get(torch.version.cuda.partition(".")[0], 0)
    if int(driver.partition(".")[0]) < least:
        return f"{found} is built for CUDA {torch.version.cuda}, which needs driver {least} or later"
    return f"{found} cannot start CUDA {torch.version.cuda} on it"
