"""Ctrl-C while the command imports torch. A stand-in for torch sends it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.mark.parametrize(
    ("arguments", "is_quiet"),
    [
        (["-m", "treadle", "demo"], True),
        (["-u", "-m", "treadle"], True),
        (["bin/treadle", "demo"], True),
        (["bin/script.py", "treadle"], False),
        (["-m", "project", "treadle"], False),
    ],
)
def test_ctrl_c_during_the_imports_ends_the_command_quietly_and_is_left_to_other_programs(arguments, is_quiet):
    for name in ("bin/treadle", "bin/script.py", "project/__init__.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("from treadle.cli.main import main")
    for name in ("torch", "numpy"):
        Path(f"{name}.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    ended = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([os.getcwd(), str(ROOT / "src")])},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job's is ignored
        capture_output=True,
        text=True,
    )
    assert ended.returncode == -signal.SIGINT
    assert (ended.stderr == "") if is_quiet else ("KeyboardInterrupt" in ended.stderr)
