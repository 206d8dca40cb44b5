"""The guards of `cuda_graphs` on other libraries' models, with the double that records and replays on a CPU."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import treadle
from tests.helpers import assert_equal, outcome, trainer_for
from tests.recorded_graphs import RecordedCapture, count_graphs

pytestmark = pytest.mark.filterwarnings(r"error:\[not-captured\]")

TINY = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "resnet": lambda: torchvision.models.resnet18(num_classes=4),
    "vit": lambda: timm.create_model("test_vit", img_size=32, num_classes=4, depth=2, drop_path_rate=0.3),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**TINY, bos_token_id=0, eos_token_id=0)),
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY, intermediate_size=32)),
}


def trained(name, cuda_graphs, **more):
    treadle.seed(0)
    model = MODELS[name]()
    if isinstance(model, transformers.PreTrainedModel):
        batches = [{"input_ids": ids, "labels": ids, **more} for ids in torch.randint(32, (8, 2, 6))]
        options = {"step": lambda model, batch: model(**batch).loss}
    else:
        batches = [(images, torch.randint(4, (4,))) for images in torch.randn(8, 4, 3, 32, 32)]
        options = {"loss_fn": nn.CrossEntropyLoss()}
    trainer = trainer_for(model, lr=0.01, cuda_graphs=cuda_graphs, **options)
    trainer.fit(batches, epochs=1)
    return outcome(trainer)


@pytest.mark.parametrize("name", MODELS)
def test_replays_give_the_eager_run_bit_for_bit(monkeypatch, name):
    counts = count_graphs(monkeypatch, RecordedCapture)
    assert_equal(trained(name, True), trained(name, False))
    assert (counts.captures, counts.replays >= 8) == (2, True)


@pytest.mark.parametrize("more", [{"attention_mask": torch.ones(2, 6, dtype=torch.int64)}, {"use_cache": False}])
def test_an_attention_mask_is_read_on_the_host_and_so_are_the_positions_without_a_cache(monkeypatch, more):
    count_graphs(monkeypatch, RecordedCapture)
    with pytest.warns(treadle.TreadleWarning, match="reads a tensor's value on the host"):
        assert_equal(trained("llama", True, **more), trained("llama", False, **more))
