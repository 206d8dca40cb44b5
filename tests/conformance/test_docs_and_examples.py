"""The code in docs/libraries.md, and the two recipes that fine-tune a real pretrained model."""

import re
import sys
from pathlib import Path

import peft
import pytest
import timm
import torch
from PIL import Image
from torch.nn import functional as F
from torch_geometric.loader import DataLoader

import treadle
from tests.conformance import (
    test_byol,
    test_detection,
    test_graphs,
    test_lstm,
    test_timm,
    test_transformers,
    test_updates,
)
from tests.conformance.harness import shuffled
from tests.helpers import ROOT, assert_close
from treadle.training.recipe import load_recipe

INTRODUCTION, *_rest = re.split(r"(?m)^## (.*)\n", (ROOT / "docs/libraries.md").read_text("utf-8"))
SECTIONS = dict(zip(_rest[::2], _rest[1::2], strict=True))


def names_in(parts):
    return {"model": parts.model, "train": parts.train, "valid": parts.valid}


def language_model():
    model, train_set, valid_set = test_transformers.model_and_texts(lora=False)
    train = shuffled(train_set, 2, collate_fn=test_transformers.PAD)
    valid = treadle.Loader(valid_set, 2, collate_fn=test_transformers.PAD)
    return {"model": model, "train": train, "valid": valid, "step": test_transformers.counted_step}


def node_classifier():
    graphs = test_graphs.graphs(24)
    for graph in graphs:
        graph.y = graph.node_y
    return {"model": test_graphs.GCN(0), "train": DataLoader(graphs[:18], 6, True), "valid": DataLoader(graphs[18:], 6)}


def byol():
    parts = test_byol.Parts()
    return names_in(parts) | {"knn_accuracy": parts.knn}


def lstm():
    model, _, train, valid = test_lstm.parts()
    return {"model": model, "train": train, "valid": valid}


def detector():
    return names_in(test_detection.Parts(treadle.data.Ragged(0, 1))) | {"metric": test_detection.Overlap()}


# What the reader of each section is taken to have.
GIVEN = {
    "timm": lambda: names_in(test_timm.Parts()),
    "Hugging Face transformers": language_model,
    "LoRA": language_model,
    "DPO and other frozen references": lambda: names_in(test_transformers.Preferences(reference_is_inside=False)),
    "Schedule-free optimizers": lambda: names_in(test_updates.Classifier()),
    "L-BFGS and physics-informed losses": lambda: names_in(test_updates.Poisson()),
    "SAM": lambda: names_in(test_updates.Classifier()),
    "Stochastic weight averaging": lambda: names_in(test_updates.Classifier()),
    "Quantization-aware training": lambda: names_in(test_updates.Classifier(batch_norm=False)),
    "torchvision's detectors": detector,
    "PyTorch Geometric": node_classifier,
    "BYOL and a kNN score": byol,
    "An LSTM that carries its state": lstm,
}


@pytest.mark.parametrize("title", SECTIONS)
def test_a_sections_code_runs_and_learns(title):
    names = GIVEN[title]()
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", INTRODUCTION + SECTIONS[title])), names)
    losses = names["history"]["train_loss"]
    assert losses[-1] < losses[0]


@pytest.fixture
def _path_restored(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.usefixtures("_path_restored")
def test_the_timm_example_learns_and_its_run_loads_into_a_timm_model():
    build = load_recipe(ROOT / "examples/timm_fine_tune.py")
    for number in range(100):
        stripes = (torch.arange(32) // 4 % 2).expand(32, 32)
        pixels = 100 * (stripes.T if number % 2 else stripes) + torch.randint(150, (32, 32))
        path = Path("stripes", "across" if number % 2 else "down", f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.byte().numpy()).save(path)

    job = build(images=Path("stripes"), size=32, batch_size=16, epochs=6)
    accuracy = max(job.fit(run_dir="run")["valid_accuracy"])
    model = treadle.load_weights(timm.create_model("resnet18", num_classes=2), "run").eval()
    right = torch.cat([model(images).argmax(1) == labels for images, labels in job.valid])
    assert right.float().mean().item() == pytest.approx(accuracy)
    assert accuracy > 0.9


@pytest.mark.usefixtures("_path_restored")
def test_the_lora_example_learns_and_its_adapter_loads_into_peft():
    build = load_recipe(ROOT / "examples/lora.py")
    Path("notes.txt").write_text("\n\n".join(f"Loom {n} wove {'very ' * (n % 3)}fine cloth." for n in range(20)))
    job = build(text=Path("notes.txt"), accumulate=2, lr=3e-3)
    before = job.trainer.evaluate(job.valid)["loss"]
    after = min(job.fit()["valid_loss"])
    assert after < 0.8 * before

    model = peft.AutoPeftModelForCausalLM.from_pretrained("runs/lora-adapter")
    (batch,) = job.valid
    logits = model(batch["input_ids"], batch["attention_mask"]).logits
    assert_close(F.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:]).item(), after)
