"""A store's URL, which may hold credentials, and so is never shown as it was given."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")  # a single letter is a Windows drive
# A password may have slashes, as the secret keys of AWS do. Digits and a slash after the colon are a port.
_LOGIN = re.compile(r"(?<=://)(?:[^/:]*:(?!\d+/).*|[^/?]*)@")
_QUERY = re.compile(r"\?.*")
_CONTAINER_BEFORE_HOST = re.compile(r"(az|abfss?)://[^:]*$")  # abfs://container@account.dfs.core.windows.net/path
_SHORTEST_SECRET = 8  # shorter parts, such as the 1 of "?version=1", are hidden only where the whole is repeated


def is_url(text: object) -> bool:
    return isinstance(text, str) and _URL.match(text) is not None


def cache_folder() -> Path:
    """Returns the folder for this machine's copies of runs that are kept at a URL."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "treadle")
    return Path(os.environ.get("TREADLE_CACHE") or default).expanduser().absolute()


class Url:
    """As text, it is the URL without a user, a password or a query.

    Attributes:
        given: The URL with its credentials, which is for fsspec alone.
        credentials: The parts that are not shown.
    """

    def __init__(self, given: str) -> None:
        login = None if _CONTAINER_BEFORE_HOST.match(given) else _LOGIN.search(given)
        shown = given.replace(login[0], "", 1) if login else given
        query = _QUERY.search(shown)
        self.given = given
        self.credentials = [match[0] for match in (login, query) if match]
        self.protocol = given.partition(":")[0]
        self._shown = re.sub(r"(?<=[^/:])/+$", "", _QUERY.sub("", shown))

    def __str__(self) -> str:
        return self._shown

    def __repr__(self) -> str:
        return f"Url({self._shown!r})"

    @property
    def name(self) -> str:
        """The last part of the path, as a name that any system allows for a folder."""
        return re.sub(r"[^\w.=,+-]", "_", self._shown.rpartition("/")[2]).strip(".")[:100] or "run"

    @property
    def local_copy(self) -> Path:
        return cache_folder() / "runs" / hashlib.sha256(os.fsencode(self._shown)).hexdigest()[:16] / self.name

    def below(self, folder: str) -> "Url":
        query = next((part for part in self.credentials if part.startswith("?")), "")
        return Url(f"{self.given.removesuffix(query).rstrip('/')}/{folder}{query}")

    def removed_from(self, value: Any) -> Any:
        """Returns a JSON value, such as a config, without the credentials wherever it repeats them."""
        if isinstance(value, dict):
            return {key: self.removed_from(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.removed_from(each) for each in value]
        if isinstance(value, str):
            for part in self.credentials:
                value = value.replace(part, "")
        return value

    def hidden_in(self, message: str) -> str:
        """Returns a library's message without the credentials, of which it may quote any piece, decoded or not."""
        message = str(self.removed_from(message))
        pieces = [piece for part in self.credentials for piece in re.split(r"[:@?&=]", part)]
        secrets = [piece for piece in pieces if len(piece) >= _SHORTEST_SECRET]
        secrets += [part.partition(":")[2].removesuffix("@") for part in self.credentials if part.endswith("@")]
        for secret in sorted(filter(None, {*secrets, *map(unquote, secrets)}), key=len, reverse=True):
            message = message.replace(secret, "***")
        return message
