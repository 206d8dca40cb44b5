import pytest
import torch

from tests.helpers import Weight, on_purpose, trainer_for
from treadle import Loader


class Numbered:
    """Each example is full of its own index: a field that goes through a slot, and one that is too small to."""

    def __len__(self):
        return 240

    def __getitem__(self, index):
        return {"large": torch.full((2**17,), float(index)), "small": torch.tensor(index)}


@on_purpose("unshuffled")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_no_memory_is_used_again_before_the_device_has_read_it(device, workers, accumulate):
    """The device lags far behind the host. A slot or a copy that was given out too soon would hold a later batch."""
    seen, load = [], torch.randn((4096, 4096) if device.type == "cuda" else (2, 2), device=device)

    def step(model, batch):
        load @ load
        seen.append(torch.stack([*batch["large"].aminmax(dim=1), batch["small"].float()]))
        return model(batch["large"]).mean()

    loader = Loader(Numbered(), 4, num_workers=workers, pin_memory=device.type == "cuda", sampler=range(240))
    trainer_for(Weight(), step=step, lr=0, device=device, accumulate=accumulate).fit(loader, epochs=2, log_every=1000)
    assert torch.equal(torch.cat(seen, 1).cpu(), torch.arange(240.0).repeat(3, 2))
