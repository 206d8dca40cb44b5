"""Has Ctrl-C end the `treadle` command without a traceback, in the seconds for which it imports torch.

Python imports the package before any code of the command can run, so the package imports this module first. In any
other program it does nothing.
"""

import os
import signal
import sys


def _is_the_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m" and len(sys.orig_argv) > len(sys.argv):  # as it is until Python has found the module
        return sys.orig_argv[-len(sys.argv)] == "treadle"
    return os.path.basename(program) == "treadle"


_dies_of_ctrl_c = _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler
if _dies_of_ctrl_c:
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def end_of_startup() -> None:
    """From now on Ctrl-C raises KeyboardInterrupt again, so that the command can clean up."""
    if _dies_of_ctrl_c:
        signal.signal(signal.SIGINT, signal.default_int_handler)
