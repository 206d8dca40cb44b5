"""`python -m treadle` is the `treadle` command."""

import sys

from treadle.cli.launch import end_with_launcher
from treadle.cli.main import main

if __name__ == "__main__":
    end_with_launcher()
    sys.exit(main())
