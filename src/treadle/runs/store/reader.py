"""Reading a run in a store. Files are downloaded when they are asked for, to a folder of the reader's own."""

import atexit
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from treadle.runs.checkpoint import DamagedFile
from treadle.runs.directory import RunDirectory
from treadle.runs.files import writing
from treadle.runs.store.client import Store, patiently
from treadle.runs.store.layout import CHECKPOINTS, checkpoint_name, read_manifest, steps_in
from treadle.runs.store.local_copy import LocalCopy
from treadle.runs.store.url import cache_folder


class StoreReader(RunDirectory):
    """The run as it was when this was made. Its weights stay on disk as long as this does, and the rest until exit."""

    def __init__(self, store: Store) -> None:
        self.manifest = patiently(lambda: read_manifest(store))
        super().__init__(_scratch_folder() / store.url.name)
        self._store, self._copy = store, LocalCopy(self.path)
        weakref.finalize(self, _remove_weights, self.path)
        for name in ("run.json", "encoding.json"):  # for those who take `path` for a run directory
            self.file(name)

    def __str__(self) -> str:
        return str(self._store.url)

    def steps(self) -> list[int]:
        return steps_in(self.manifest.files)

    def file(self, name: str) -> Path | None:
        return self.path / name if self._copy.fetch(self._store, self.manifest, name) else None

    def _read(self, step: int) -> dict[str, Any]:
        if not self._copy.fetch_checkpoint(self._store, self.manifest, step):
            raise DamagedFile(f"{self}/{checkpoint_name(step)} has been deleted")
        return super()._read(step)


def _scratch_folder() -> Path:
    parent = cache_folder() / "reading"
    with writing(parent):
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=parent))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _remove_weights(path: Path) -> None:
    shutil.rmtree(path / CHECKPOINTS, ignore_errors=True)
    for weights in path.glob("*.pt"):
        weights.unlink(missing_ok=True)
