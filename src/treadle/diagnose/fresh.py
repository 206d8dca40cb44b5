"""Building a recipe's job in a process that has never run any of the user's code."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from treadle.core import seeds
from treadle.core.errors import ConfigError, TreadleError
from treadle.runs.signals import end_with_parent, ending_signals, exiting_on_signals
from treadle.training.job import Job
from treadle.training.recipe import Build, build_job, load_function, settings_of

T = TypeVar("T")

_IN_FRESH_PROCESS = "TREADLE_FRESH_PROCESS"  # the id of the process that asked for it
_COMMAND = """
import signal
signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that Ctrl-C during the imports prints no traceback
from treadle.diagnose.fresh import serve
serve()
"""


class FunctionRef(NamedTuple):
    """Where to import a top-level function from. `module` is set only if its file is part of a package."""

    file: Path
    function: str
    module: str | None


@dataclass(frozen=True)
class Recipe:
    """All that another process needs to build a job."""

    build: FunctionRef | bytes  # bytes are the pickled function
    settings: dict[str, Any]
    seed: int
    deterministic: bool

    def changed(self, settings: Mapping[str, Any], seed: int) -> "Recipe":
        seeding = {"seed": seed} if "seed" in self.settings else {}
        return dataclasses.replace(self, settings={**self.settings, **settings, **seeding}, seed=seed)

    def job(self) -> Job:
        seeds.seed(0)  # the recipe's file may draw random numbers as it is imported
        if isinstance(self.build, bytes):
            build = pickle.loads(self.build)
        elif self.build.module is not None:
            build = getattr(importlib.import_module(self.build.module), self.build.function)
        else:
            build = load_function(self.build.file, self.build.function, "a treadle.Job")
        return build_job(build, self.settings, self.seed, deterministic=self.deterministic)


def recipe_of(build: Build, settings: Mapping[str, Any] | None, seed: int, deterministic: bool, tool: str) -> Recipe:
    if os.environ.get(_IN_FRESH_PROCESS):
        raise ConfigError(f'{tool} imports this file again. Put the call under `if __name__ == "__main__":`.')
    if not callable(build):
        raise ConfigError(f"{tool} takes the function that builds a job, not a {type(build).__name__}: {tool}(build).")
    given = dict(settings or {})
    while isinstance(build, functools.partial) and not build.args:
        given = build.keywords | given
        build = build.func
    defaults = {each.name: each.default for each in settings_of(build)}
    seeding = {"seed": seed} if "seed" in defaults else {}
    # Defaults are recorded with a run too, so that a change of one is noticed.
    simple = {name: value for name, value in defaults.items() if _is_simple(value)}
    return Recipe(_sendable(build), simple | seeding | given, seeds.checked_seed(seed), deterministic)


def _is_simple(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_simple, value))
    return isinstance(value, int | float | str | Path | None)


class FreshProcesses:
    """Calls functions in fresh processes, one at a time.

    Importing torch takes seconds. So on Linux, a server process imports only torch, and then forks for each call.
    The call and its result go through files. A line on the server's stdin starts it, and one on stdout ends it.
    """

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._server: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., T], *arguments: Any, shows_output: bool = False) -> T:
        """Return `function(*arguments)`, run in a fresh process. Any failure is raised as a TreadleError."""
        folder = Path(self._folder.name)
        (folder / "path").write_bytes(pickle.dumps([os.path.abspath(each) for each in sys.path]))
        (folder / "call").write_bytes(pickle.dumps((function, arguments, shows_output)))
        (folder / "result").unlink(missing_ok=True)
        if self._server is None or self._server.poll() is not None:
            command, pipe = [sys.executable, "-c", _COMMAND, str(folder)], subprocess.PIPE
            environment = os.environ | {_IN_FRESH_PROCESS: str(os.getpid())}
            self._server = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
        assert self._server.stdin is not None
        assert self._server.stdout is not None
        self._server.stdin.write(b"\n")
        self._server.stdin.flush()
        with exiting_on_signals():  # so that `close` lets the call save
            status = self._server.stdout.readline().strip().decode()
        if not status or sys.platform != "linux":
            status = str(self._server.wait())
        if not (folder / "result").exists():
            raise TreadleError(f"its process ended with status {status}")
        failure, result = pickle.loads((folder / "result").read_bytes())
        if failure:
            raise TreadleError(failure)
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        """Stop the server. A call that is under way gets SIGTERM, on which a run saves a checkpoint."""
        if self._server is not None:
            self._server.terminate()
            self._server.communicate()
        self._folder.cleanup()


def serve() -> None:
    """The server's main function. It keeps stdout for exit statuses, and sends what calls print to stderr."""
    folder, statuses = Path(sys.argv[1]), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    end_with_parent(int(os.environ[_IN_FRESH_PROCESS]))
    if sys.platform != "linux":
        return _run_call(folder) if sys.stdin.readline() else None
    # A terminal or a cluster sends these to the child too, and this process must outlast its save.
    handlers = {each: signal.signal(each, signal.SIG_IGN) for each in ending_signals() if each != signal.SIGTERM}
    importlib.import_module("torch._dynamo")  # slow, and every optimizer imports it
    server = os.getpid()
    while sys.stdin.readline():
        if (child := os.fork()) == 0:
            statuses.close()
            end_with_parent(server)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            return _run_call(folder)
        signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with contextlib.suppress(BrokenPipeError):
            statuses.write(b"%d\n" % status)


def _run_call(folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.path[:] = pickle.loads((folder / "path").read_bytes())
    sys.stdin = open(os.devnull)  # noqa: SIM115
    outcome: tuple[str | None, Any]
    try:
        function, arguments, shows_output = pickle.loads((folder / "call").read_bytes())
        if not shows_output:
            for descriptor in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        outcome = None, function(*arguments)
    except KeyboardInterrupt:
        return
    except TreadleError as error:
        outcome = f"{type(error).__name__}: {error}", None
    except Exception:
        outcome = traceback.format_exc(-4), None
    (folder / "result").write_bytes(pickle.dumps(outcome))


def _sendable(build: Build) -> FunctionRef | bytes:
    """Refer to a function by name if it has a file, so that the whole file runs afresh. Otherwise, pickle it."""
    module, name = inspect.getmodule(build), getattr(build, "__name__", "")
    file = getattr(module, "__file__", None)
    if module is not None and file is not None and os.path.isfile(file) and getattr(module, name, None) is build:
        spec = module.__spec__
        return FunctionRef(Path(file).resolve(), name, spec.name if spec and spec.parent else None)
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(build))
    except Exception as error:
        raise ConfigError(f"build cannot be sent to a fresh process: {error}. Put it at the top of a file.") from error
