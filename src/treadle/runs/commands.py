"""Commands that messages and reports give the user to paste."""

import shlex


def explain_command(run_dir: str, step: int) -> str:
    """A run does not say which recipe made it, so the user puts its name in the place of recipe.py."""
    return shlex.join(["treadle", "explain", "recipe.py", "--run-dir", run_dir, "--step", str(step)])
