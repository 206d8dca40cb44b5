"""A table from start to end: train on a CSV, then predict for a new file from the run's directory alone.

    python examples/wine.py

The 178 wines come with scikit-learn (Forina and others, from the UCI repository; CC BY 4.0).
"""

import csv
from pathlib import Path

import torch
from sklearn.datasets import load_wine
from torch import nn

import treadle
from treadle.data import Table, split


def build(data: Path = Path("runs/wine.csv"), lr: float = 3e-3, epochs: int = 30) -> treadle.Job:
    """Tell three cultivars apart by 13 measurements."""
    if not data.exists():
        write_wines(data, range(178), with_target=True)
    train_set, valid_set = split(Table(data, "cultivar", standardize=True), 0.25, stratify=True)

    model = nn.Sequential(nn.Linear(len(train_set.feature_names), 32), nn.ReLU(), nn.Linear(32, len(train_set.classes)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    trainer = treadle.Trainer(model, optimizer, nn.CrossEntropyLoss(), metrics={"accuracy": treadle.metrics.Accuracy()})
    return treadle.Job(
        trainer, treadle.Loader(train_set, 16, shuffle=True), treadle.Loader(valid_set, 64), epochs=epochs
    )


def write_wines(path, rows, with_target):
    wine = load_wine()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(wine.feature_names + ["cultivar"] * with_target)
        writer.writerows([*wine.data[row], *[wine.target_names[wine.target[row]]] * with_target] for row in rows)


if __name__ == "__main__":
    treadle.seed(0)
    job = build()
    job.fit(run_dir="runs/wine")

    write_wines(Path("runs/new-wines.csv"), [0, 100, 170], with_target=False)
    new = Table("runs/new-wines.csv", like="runs/wine")  # with the means and deviations of the training rows
    print("Predicted:", [new.classes[number] for number in job.trainer.predict(treadle.Loader(new, 64)).argmax(1)])
