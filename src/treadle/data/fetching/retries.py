"""Trying a shard again after a network or I/O error."""

import contextvars
import gzip
import http.client
import tarfile
import time

from torch.utils.data import get_worker_info

from treadle.core.errors import DataError, note
from treadle.data.fetching.fetcher import wrap_error

WAITS = (0.25, 1.0, 2.0, 4.0)  # seconds, before each further try at one place

# An archive whose connection is cut seems to end too soon, which gives the last two.
_TRANSIENT = (OSError, http.client.HTTPException, EOFError, tarfile.ReadError)
_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, gzip.BadGzipFile)
_OF_LIBRARIES = {  # the network errors that are no OSError, by package and class, so that none need be imported
    ("aiohttp", "ClientError"),
    ("botocore", "ConnectionError"),
    ("botocore", "HTTPClientError"),
    ("botocore", "IncompleteReadError"),
    ("httpx", "HTTPError"),
    ("urllib3", "HTTPError"),
}
_TRY_LATER = (408, 429)  # the only HTTP statuses below 500 that do not blame the request


class Retries:
    """The failures in reading one shard. Their count starts again whenever a try gets further than any before."""

    def __init__(self, shard: str) -> None:
        self._shard = shard
        self._failures = 0
        self.furthest = 0  # the most records that a failed try has read

    def wait_or_raise(self, error: Exception, record: int) -> None:
        """Wait for the next try after `error` at a record. Raises a DataError if none is worth making."""
        what = f"reading record {record} of {self._shard}"
        if not is_transient(error):
            raise wrap_error(what, error) from error
        if record > self.furthest:
            self.furthest = record
            self._failures = 0
        if self._failures == len(WAITS):
            raise DataError(
                f"{wrap_error(what, error)}\nIt was tried {len(WAITS) + 1} times. Once the shard can be read, start "
                "again: a run with a run_dir goes on from where it stopped."
            ) from error
        wait = WAITS[self._failures]
        self._failures += 1
        _tell(f"Trying again in {wait:g} s, as {what} failed with {type(error).__name__}: {error}")
        time.sleep(wait)


def is_transient(error: BaseException) -> bool:
    """Whether an error, or one that it was raised from, may pass by itself."""
    if isinstance(status := _http_status(error), int):
        return status >= 500 or status in _TRY_LATER
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__}
    if kinds & _OF_LIBRARIES or (isinstance(error, _TRANSIENT) and not isinstance(error, _PERMANENT)):
        return True
    cause = error.__cause__
    return cause is not None and cause is not error and is_transient(cause)


def _http_status(error: BaseException) -> object:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "status", None) or getattr(response, "status_code", None)


def _tell(line: str) -> None:
    if get_worker_info() is None:
        note(line)
    else:  # on stderr: a forked worker has only a copy of the run's display
        contextvars.Context().run(note, line)
