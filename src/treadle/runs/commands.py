"""Commands that messages and reports give the user to paste."""

import shlex
import sys
from pathlib import Path


def explain_command(run_dir: str, step: int) -> str:
    run_flag = [f"--run-dir={run_dir}"] if run_dir.startswith("-") else ["--run-dir", run_dir]
    return shlex.join(["treadle", "explain", _recipe(), *run_flag, "--step", str(step)])


def _recipe() -> str:
    """The recipe that this process is training. A run does not say which made it, so elsewhere the user fills it in."""
    match sys.argv:
        case [program, "train", recipe, *_] if _is_treadle(program):
            return recipe
        case [program, "demo", *_] if _is_treadle(program):
            return "demo"
    return "recipe.py"


def _is_treadle(program: str) -> bool:
    return Path(program).stem == "treadle" or Path(program).match("treadle/__main__.py")
