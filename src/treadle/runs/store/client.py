"""The few things that a run asks of a store, through fsspec. Their errors name the URL, and no credential."""

import posixpath
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from treadle.core.errors import CheckpointError, ConfigError, missing_extra
from treadle.runs.store.url import Url

T = TypeVar("T")

_PAUSES = (0.5, 1.0, 2.0, 4.0)  # seconds between the tries of a call that the user is waiting for
# Errors that trying again will not cure. They go by name, as most are of libraries that may not be installed.
_REFUSALS = {"PermissionError", "NoCredentialsError", "PartialCredentialsError", "AuthenticationException"}
_MISTAKES = {"FileNotFoundError", "NotADirectoryError", "ParamValidationError", "ProfileNotFound"}
_MISTAKES |= {"NotImplementedError", "ValueError", "TypeError"}


class StoreError(CheckpointError):
    """A call to the store has failed."""


class Unreachable(StoreError):
    """A call to the store has failed in a way that may pass, as in an outage."""


class Store:
    """The objects below a URL. A key is an object's path from there."""

    def __init__(self, url: Url, fs: Any = None, root: str = "") -> None:
        """`fs` is a file system that is connected already, and `root` the URL's path in it."""
        self.url, self._fs, self._root = url, fs, root
        patiently(lambda: self._call("open", lambda _: None))
        root = self._root
        self._has_folders = root.startswith("/")  # a bucket has none, and fsspec would make the bucket for them
        if any(part in root for part in url.credentials):
            raise ConfigError(
                f"{url.protocol}:// takes no user, password or query in its URL. Give {url}, and put the credentials "
                "in the environment, as with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        if not self._root or {".", ".."} & set(root.split("/")) or "//" in root:
            raise ConfigError(f"{url} names no place in a store. Give a full path, as in s3://bucket/runs/first.")

    def below(self, folder: str) -> "Store":
        return Store(self.url.below(folder), self._fs, self._path(folder))

    def files_in(self, folder: str) -> list[str]:
        """Returns the keys directly in a folder. "" is the URL itself."""
        return self._listed(folder, "file")

    def folders_in(self, folder: str) -> list[str]:
        return self._listed(folder, "directory")

    def files_below(self, folder: str) -> list[str]:
        """Returns the keys in a folder and in all folders below it."""
        paths = self._call("list", lambda fs: fs.find(self._path(folder)), if_missing=[])
        return [key for path in paths if (key := self._key(path)) != folder]

    def read(self, key: str) -> bytes | None:
        """Returns None if there is no such object."""
        content: bytes | None = self._call("read", lambda fs: fs.cat_file(self._path(key)), if_missing=None)
        return content

    def download(self, key: str, path: Path) -> bool:
        """Returns False if there is no such object."""
        return self._call("read", lambda fs: fs.get_file(self._path(key), str(path)), if_missing=False) is not False

    def write(self, key: str, content: bytes) -> None:
        self._make_folder_for(key)
        self._call("write to", lambda fs: fs.pipe_file(self._path(key), content))

    def upload(self, path: Path, key: str) -> None:
        self._make_folder_for(key)
        self._call("write to", lambda fs: fs.put_file(str(path), self._path(key)))

    def delete(self, key: str) -> None:
        self._call("delete from", lambda fs: fs.rm_file(self._path(key)), if_missing=None)

    def _listed(self, folder: str, kind: str) -> list[str]:
        entries = self._call("list", lambda fs: fs.ls(self._path(folder), detail=True), if_missing=[])
        return sorted({self._key(entry["name"]) for entry in entries if entry["type"] == kind} - {folder})

    def _make_folder_for(self, key: str) -> None:
        if self._has_folders:
            self._call("write to", lambda fs: fs.makedirs(posixpath.dirname(self._path(key)), exist_ok=True))

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}".rstrip("/")

    def _key(self, path: str) -> str:
        return path.removeprefix(self._root).strip("/")

    def _call(self, verb: str, function: Callable[[Any], Any], if_missing: Any = ...) -> Any:
        try:
            if self._fs is None:
                self._fs, self._root = _connect(self.url)
            self._fs.invalidate_cache()  # other machines change the store
            return function(self._fs)
        except ConfigError:
            raise
        except Exception as error:  # each store's library has its own
            if isinstance(error, FileNotFoundError) and if_missing is not ...:
                return if_missing
            failure = self._explained(verb, error)
        if self._fs is not None and not self._fs.async_impl:  # one connection, as with SFTP, which may now be dead
            self._fs = None
        raise failure  # outside the handler, so that no traceback shows the library's own message

    def _explained(self, verb: str, error: Exception) -> StoreError:
        kinds = {kind.__name__ for kind in type(error).__mro__}
        # It may quote another URL, such as the server's, with a login or a signature of its own.
        said = re.sub(r"\w+://\S+", lambda url: str(Url(url[0])), self.url.hidden_in(str(error)))
        problem = f"cannot {verb} {self.url} ({type(error).__name__}: {' '.join(said.split())[:300]})."
        if kinds & _REFUSALS:
            return StoreError(f"{problem} Check the credentials. Training needs to list, read, write and delete there.")
        if kinds & _MISTAKES:
            return StoreError(f"{problem} Check the URL, and that its bucket exists.")
        return Unreachable(f"{problem} Check the network, the store's address and the credentials.")


def patiently(call: Callable[[], T]) -> T:
    """Call it, and again a few times if the store does not answer."""
    for pause in _PAUSES:
        try:
            return call()
        except Unreachable:
            time.sleep(pause)
    return call()


def _connect(url: Url) -> tuple[Any, str]:
    """Returns the URL's file system, and its path there."""
    import fsspec

    if "::" in str(url).partition("://")[0]:
        raise ConfigError(f"{url} is a chain of URLs. Give the store's own: Treadle keeps a local copy itself.")
    is_s3 = url.protocol in ("s3", "s3a")
    try:
        fsspec.get_filesystem_class(url.protocol)
    except ImportError as error:
        raise (missing_extra("s3fs", "s3") if is_s3 else ConfigError(f"{url} cannot be opened: {error}")) from None
    except ValueError:
        raise ConfigError(
            f"{url} cannot be opened: fsspec knows no {url.protocol}://. Check the spelling, as in s3://bucket/runs/a."
        ) from None
    options: dict[str, Any] = {"skip_instance_cache": True}
    if is_s3:
        # botocore would draw the pauses between its retries from `random`, and so change the draws of training.
        given = fsspec.config.conf.get(url.protocol, {}).get("config_kwargs", {})
        options["config_kwargs"] = given | {"retries": {"total_max_attempts": 1}}
    fs, root = fsspec.url_to_fs(url.given, **options)
    return fs, root.rstrip("/")
