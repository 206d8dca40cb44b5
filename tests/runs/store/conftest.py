import pytest


@pytest.fixture(autouse=True)
def _local_copies_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
