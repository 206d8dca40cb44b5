"""The thread that uploads a run. It tries again after any failure of the store, and training never waits for it."""

import threading
import time

from treadle.runs.store.client import StoreError
from treadle.runs.store.mirror import Mirror

HEARTBEAT_SECONDS = 120.0  # the longest pause between rounds, which keeps the log in the store fresh
PATIENCE_SECONDS = 300.0  # how long the end of a run waits for a store that fails

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0  # seconds between tries


class Uploader:
    """Makes a round whenever it is woken.

    Attributes:
        failure: What has ended the uploads for good.
        outage: The last round's error, if the store has failed it.
    """

    def __init__(self, mirror: Mirror) -> None:
        self.failure: Exception | None = None
        self.outage: StoreError | None = None
        self._mirror = mirror
        self._has_news = threading.Event()
        self._is_ending = threading.Event()
        self._is_abandoned = False
        self._worked_at = time.monotonic()  # when the present outage began, as far as it counts
        self._thread = threading.Thread(target=self._run, name="treadle-upload", daemon=True)
        self._thread.start()

    @property
    def outage_seconds(self) -> float:
        return 0.0 if self.outage is None else time.monotonic() - self._worked_at

    def wake(self) -> None:
        self._has_news.set()

    def finish(self, timeout: float | None = None) -> bool:
        """Wait until the store has everything, or `failure` says why not. Returns False if `timeout` came first."""
        if not self._is_ending.is_set():
            self._worked_at = time.monotonic()
            self._is_ending.set()
            self.wake()
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def abandon(self) -> None:
        """Begin no further round."""
        self._is_abandoned = True
        self.wake()

    def _run(self) -> None:
        try:
            while not self._is_abandoned:
                self._has_news.clear()
                is_last = self._is_ending.is_set()
                if self._send_until_it_works(is_last):
                    if is_last:
                        return
                    self._has_news.wait(HEARTBEAT_SECONDS)
        except Exception as error:
            self.failure = error

    def _send_until_it_works(self, is_last: bool) -> bool:
        pause = _FIRST_PAUSE
        while not self._is_abandoned:
            try:
                is_all = self._mirror.send(is_last=is_last)
            except StoreError as error:  # even a refusal, as credentials expire and are renewed
                if self.outage is None:
                    self._worked_at = time.monotonic()
                self.outage = error
                if self._is_ending.is_set() and self.outage_seconds >= PATIENCE_SECONDS:
                    raise
            else:
                self.outage = None
                return is_all
            if self._is_ending.is_set():  # a cluster gives a job little time after SIGTERM
                time.sleep(min(pause, 1.0))
            else:
                self._is_ending.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        return False
