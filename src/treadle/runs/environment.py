"""The software, hardware and git commit that `run.json` records."""

import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from treadle.core.ranks import ranks
from treadle.core.version import __version__

_GIT_STATUS = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]


def environment(device: torch.device) -> dict[str, Any]:
    """Returns the versions, device and settings that bit-for-bit reproducibility depends on."""
    return {
        "versions": {
            "treadle": __version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
        "device": str(device),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "ranks": ranks(),
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


def git_state() -> dict[str, Any] | None:
    """Returns the commit and dirty flag of the working directory's repository, or else of the script's."""
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or ".").parent
    is_installed = "site-packages" in script.parts or script.name == "bin"
    for folder in [Path()] if is_installed else [Path(), script]:
        try:
            status = subprocess.run(_GIT_STATUS, cwd=folder, capture_output=True, check=True, timeout=5)
        except (OSError, subprocess.SubprocessError):
            continue
        lines = status.stdout.decode(errors="replace").splitlines()
        commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid")), "(initial)")
        if commit != "(initial)":
            return {"commit": commit, "dirty": any(not line.startswith("#") for line in lines)}
    return None
