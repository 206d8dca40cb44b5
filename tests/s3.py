"""An S3 server on loopback, behind a proxy that can fail as a network does.

with s3_server() as server, Proxy(server) as proxy:
    os.environ.update(environment(proxy.port, cache))  # before any call to S3, and for child processes
    trainer.fit(..., run_dir=f"s3://{BUCKET}/run")
"""

import contextlib
import http.client
import logging
import os
import socket
import threading
import time

BUCKET = "bucket"
HOST = "127.0.0.1"


def environment(port, cache):
    """Sends every call to S3 to `port` with dummy keys, whatever this machine has configured."""
    endpoint = f"http://{HOST}:{port}"
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
        "AWS_ACCESS_KEY_ID": "dummy-key-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": HOST,
        "no_proxy": HOST,
        "TREADLE_CACHE": str(cache),  # the machine's disk: delete it, or give another, for a new machine
    }


@contextlib.contextmanager
def s3_server():
    """Runs moto on a thread, with the empty bucket `BUCKET`. Yields its port."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = ThreadedMotoServer(HOST, 0, verbose=False)
    server.start()
    try:
        port = server.get_host_and_port()[1]
        for method, path in (("POST", "/moto-api/reset"), ("PUT", f"/{BUCKET}")):  # moto's state is the process's
            with contextlib.closing(http.client.HTTPConnection(HOST, port)) as connection:
                connection.request(method, path)
                assert connection.getresponse().status == 200
        yield port
    finally:
        server.stop()


class Proxy:
    """Passes TCP on to a port of this machine.

    Attributes:
        bytes_per_second: Set it to slow down what clients send.
        refused: The number of connections that were dropped while it was down.
        was_cut: Set when `cut_after` has cut a connection.
    """

    def __init__(self, target):
        self.bytes_per_second = None
        self.refused = 0
        self.was_cut = threading.Event()
        self._target, self._is_down, self._cut = target, False, None
        self._sockets = set()
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self._listener.close()
        self.down()

    def down(self):
        """Drop every connection, until `up`."""
        self._is_down = True
        for each in list(self._sockets):
            _shut(each)

    def up(self):
        self._is_down, self._cut = False, None

    def cut_after(self, size, *, stay_down=False):
        """Cut the first connection on which a client has sent `size` more bytes, in the middle of them."""
        self.was_cut.clear()
        self._cut = (size, stay_down)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        with client, contextlib.suppress(OSError), socket.create_connection((HOST, self._target)) as server:
            self._sockets |= {client, server}
            if self._is_down:
                self.refused += 1
            else:
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                answers = threading.Thread(target=self._answer, args=[server, client], daemon=True)
                answers.start()
                with contextlib.suppress(OSError):
                    self._ask(client, server)
                _shut(server)
                answers.join()
            _shut(client)
            self._sockets -= {client, server}

    def _ask(self, client, server):
        sent = 0
        while data := client.recv(2**16):
            cut = self._cut
            sent = sent + len(data) if cut else 0
            if cut and sent > cut[0]:
                self._cut = None
                server.sendall(data[: max(0, len(data) - (sent - cut[0]))])
                _shut(client)
                if cut[1]:
                    self.down()
                self.was_cut.set()
                return
            if rate := self.bytes_per_second:
                time.sleep(len(data) / rate)
            server.sendall(data)

    def _answer(self, server, client):
        with contextlib.suppress(OSError):
            while data := server.recv(2**16):
                client.sendall(data)
        _shut(client)


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
