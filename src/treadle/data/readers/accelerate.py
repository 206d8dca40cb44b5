"""Telling a user of Accelerate that it does not prepare a Loader.

`prepare` wraps only instances of `DataLoader`. It returns anything else untouched and in silence, so there is no call
that a Loader could answer or refuse.
"""

import sys

from treadle.core.errors import note, warn


def tell_if_unprepared() -> None:
    """Say so if the program has an `Accelerator`. On several processes, where each would read all data, warn."""
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized():
        return
    message = (
        "Accelerate's prepare() returns a Loader as it is, so its batches are neither moved to the device nor divided "
        "among processes. Give prepare() a DataLoader, or give the Loader to Trainer.fit, which does both."
    )
    if state.PartialState().num_processes > 1:
        warn("unprepared-loader", message)
    else:
        note(message)
