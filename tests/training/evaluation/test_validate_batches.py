import itertools

import pytest
import torch

import treadle
from tests.helpers import Weight, ones, trainer_for


class Resumable(torch.utils.data.IterableDataset):
    """Goes on where its last pass was left."""

    given = 0

    def __iter__(self):
        while self.given < 20:
            self.given += 1
            yield torch.full((1,), float(self.given))
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


SETS = {
    "generator": lambda: (torch.full((1,), float(n)) for n in itertools.count(1)),
    "stateful": Resumable,
    "Loader": lambda: treadle.Loader(Resumable(), 1),
    "DataLoader": lambda: torch.utils.data.DataLoader(Resumable()),
}


@pytest.mark.parametrize("kind", SETS)
def test_data_that_would_go_on_where_it_was_left_is_scored_on_the_same_batches_each_time(kind, tmp_path):
    for epochs in (3, 5):
        trainer = trainer_for(Weight(0))
        history = trainer.fit(ones(1), SETS[kind](), epochs=epochs, validate_batches=3, run_dir=tmp_path)
    assert history["valid_loss"] == [-2, -4, -6, -8, -10]
