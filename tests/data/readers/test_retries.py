"""A Stream tries a shard again after a network or I/O error."""

import collections
import errno
import gzip
import http.client
import http.server
import random
import threading
import urllib.error
import urllib.request

import botocore.exceptions
import pytest

from tests.data.datasets.test_mix import flat, trained_on
from tests.helpers import checkpoints
from treadle import DataError, Loader
from treadle.data import Mix, Stream


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The waits of this process. Forked workers do not wait either."""
    slept = []
    monkeypatch.setattr("treadle.data.fetching.retries.time", type("Clock", (), {"sleep": slept.append}))
    return slept


class Flaky:
    """Reads 100 records with a random part. Each try fails at the next of these places, until none is left."""

    def __init__(self, places=(), error=None):
        self.places, self.error, self.tries = list(places), error or ConnectionResetError("reset by peer"), 0

    def __call__(self, shard):
        self.tries += 1
        place = self.places.pop(0) if self.places else None
        for record in range(101):
            if record == place:
                raise self.error
            if record < 100:
                yield record + random.random()


def read_all(read, **options):
    return flat(Loader(Stream(["a.gz"], read, **options), 7, seed=0))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("places", [[0], [16], [47, 3, 47, 0], [100], range(1, 100, 3)], ids=str)
def test_failures_change_no_record_and_no_draw(places, shuffle, capsys):
    assert read_all(Flaky(places), shuffle=shuffle, buffer=30) == read_all(Flaky(), shuffle=shuffle, buffer=30)
    notes = capsys.readouterr().err.splitlines()
    assert len(notes) == len(places)
    assert notes[0] == (
        f"Trying again in 0.25 s, as reading record {places[0]} of shard a.gz failed with ConnectionResetError: "
        "reset by peer"
    )


def test_it_gives_up_after_five_tries_that_get_no_further(waits):
    read = Flaky([20, 50, 50, 10, 50, 0, 50])
    with pytest.raises(DataError, match=r"(?s)record 0 of shard a\.gz failed with ConnectionResetError.*tried 5 times"):
        read_all(read)
    assert (read.tries, waits) == (6, [0.25, 0.25, 1, 2, 4])


def caused_by(error, cause):
    error.__cause__ = cause
    return error


def of_botocore(code):
    return botocore.exceptions.ClientError({"ResponseMetadata": {"HTTPStatusCode": code}}, "GetObject")


def status(code):
    return urllib.error.HTTPError("url", code, "reason", {}, None)


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EIO, "I/O error"),
        TimeoutError(),
        EOFError(),
        http.client.IncompleteRead(b""),
        status(503),
        status(429),
        of_botocore(503),
        caused_by(FileNotFoundError(), ConnectionRefusedError()),  # as fsspec raises it
    ],
    ids=repr,
)
def test_errors_that_may_pass_are_retried(error):
    assert len(read_all(Flaky([5], error))) == 100


@pytest.mark.parametrize(
    "error",
    [FileNotFoundError(), PermissionError(), gzip.BadGzipFile(), ValueError(), status(404), of_botocore(403)],
    ids=repr,
)
def test_other_errors_end_the_epoch_at_once(error):
    with pytest.raises(DataError, match=f"record 5 of shard a.gz failed with {type(error).__name__}"):
        read_all(Flaky([5], error))


@pytest.mark.parametrize("length", [0, 32, 39])
def test_a_shard_that_is_shorter_on_the_next_try_is_an_error(length):
    flaky = Flaky([40])
    with pytest.raises(DataError, match=f"no longer has a record {length}"):
        read_all(lambda shard: range(length) if flaky.tries else flaky(shard))


class Shards(http.server.BaseHTTPRequestHandler):
    """Serves shards of 60 long lines. The server's `fault` says, for a shard and its nth request, what goes wrong."""

    def do_GET(self):
        shard = int(self.path[1:])
        self.server.requests[shard] += 1
        fault = self.server.fault(shard, self.server.requests[shard])
        if fault == "busy":
            return self.send_error(503)
        if fault == "hang up":
            return None
        lines = (f"{100 * shard + row} {random.Random(row).randbytes(400).hex()}\n" for row in range(60))
        body = gzip.compress("".join(lines).encode(), 1)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body[: len(body) * 3 // 4] if fault == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Shards) as server:
        server.requests, server.fault = collections.Counter(), lambda shard, request: None
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def download(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=60) as response, gzip.open(response) as lines:
        for line in lines:
            yield int(line.split()[0])


def served(server, kind):
    urls = [f"http://127.0.0.1:{server.server_port}/{shard}" for shard in range(6)]
    stream = Stream(urls, download, buffer=10, lanes=2)
    return stream if kind is Stream else Mix({"web": stream, "code": range(1000, 1009)}, {"web": 9, "code": 1}, 400)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Stream, Mix])
def test_a_flaky_server_changes_no_batch(server, kind, workers, capfd):
    expected = flat(Loader(served(server, kind), 16, seed=0))
    server.requests.clear()
    server.fault = lambda shard, request: {1: "busy", 2: "cut", 3: "hang up"}.get(request)
    assert flat(Loader(served(server, kind), 16, seed=0, num_workers=workers)) == expected
    notes = capfd.readouterr().err
    assert [notes.count(error) for error in ("Error 503", "EOFError", "RemoteDisconnected")] == [6, 6, 6]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Stream, Mix])
def test_a_run_saves_and_stops_in_an_outage_and_then_resumes_exactly(server, kind, workers):
    expected = trained_on(served(server, kind), run_dir=None)
    last_shard = [each // 100 for each in expected if each < 1000][-1]
    server.fault = lambda shard, request: "cut" if shard == last_shard else None
    for _ in range(2):  # the second run finds the outage still going on
        with pytest.raises(DataError, match=rf"(?s)/{last_shard} failed with EOFError.*tried 5 times"):
            trained_on(served(server, kind), loader={"num_workers": workers})
    saved = int(checkpoints("run")[-1].stem.removeprefix("step-"))
    assert saved > 20
    server.fault = lambda shard, request: None
    assert trained_on(served(server, kind)) == expected[10 * saved :]
