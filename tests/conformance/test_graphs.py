"""PyTorch Geometric, whose batches are objects, and whose tensors have a row for each node and not for each example."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool

import treadle
from tests.conformance.harness import QUIET, Shuffled, epoch_of, plain_step, promises, weights_of
from tests.helpers import assert_close, assert_equal

EPOCHS = 3


def graph(nodes):
    features = torch.randn(nodes, 4)
    edges = torch.randint(nodes, (2, nodes))
    return Data(features, edges, y=(features[:, :1].mean(0) > 0).long(), node_y=(features[:, 0] > 0).long())


def graphs(size):
    return [graph(int(torch.randint(3, 20, ()))) for _ in range(size)]


class GCN(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.convolution = GCNConv(4, 16)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(16, 2)

    def forward(self, graphs):
        return self.head(self.dropout(self.convolution(graphs.x, graphs.edge_index).relu()))


def graph_step(model, batch):
    return F.cross_entropy(global_mean_pool(model(batch), batch.batch), batch.y)


def node_step(model, batch):
    return treadle.Output(F.cross_entropy(model(batch), batch.node_y), count=batch.num_nodes)


class Parts:
    def __init__(self, batch_size, dropout, loader=DataLoader):
        treadle.seed(0)
        self.model = GCN(dropout)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.3, momentum=0.9)
        train_set, valid_set = graphs(17), graphs(7)
        self.train = loader(train_set, batch_size, sampler=Shuffled(train_set))
        self.valid = loader(valid_set, batch_size)


def job(*callbacks, step, loader, accumulate):
    """With accumulation, dropout is off: one batch and its parts do not get the same draws."""
    parts = Parts(6 // accumulate, 0.1 if accumulate == 1 else 0, loader)
    options = {"step": step, "accumulate": accumulate, "callbacks": callbacks}
    trainer = treadle.Trainer(parts.model, parts.optimizer, **options | QUIET)
    return treadle.Job(trainer, parts.train, parts.valid, epochs=EPOCHS, best=None)


def loss_of(output):
    return output.loss if isinstance(output, treadle.Output) else output


steps = pytest.mark.parametrize("step", [graph_step, node_step])
loaders = pytest.mark.parametrize(
    "loader", [DataLoader, partial(treadle.Loader, collate_fn=Batch.from_data_list)], ids=["theirs", "ours"]
)


@steps
@loaders
@pytest.mark.parametrize("accumulate", [1, 3])
def test_batches_of_graphs_equal_a_plain_loop(accumulate, loader, step):
    parts = Parts(6, 0.1 if accumulate == 1 else 0)
    for epoch in range(EPOCHS):
        for batch in epoch_of(parts.train, epoch):
            plain_step(parts.optimizer, loss_of(step(parts.model, batch)))
    whole_set = loss_of(step(parts.model.eval(), Batch.from_data_list(parts.valid.dataset)))

    ours = job(step=step, loader=loader, accumulate=accumulate)
    history = ours.fit()
    compare = assert_equal if accumulate == 1 else assert_close
    compare(weights_of(ours.trainer.model), weights_of(parts.model))
    assert_close(history["valid_loss"][-1], whole_set.item())


@promises
@loaders
@pytest.mark.parametrize(("step", "accumulate"), [(graph_step, 1), (node_step, 3)])
def test_batches_of_graphs(step, accumulate, loader, promise):
    promise(partial(job, step=step, loader=loader, accumulate=accumulate))


def one_graph():
    """Its training and validation nodes are told apart only by masks."""
    treadle.seed(0)
    data = graph(60)
    data.train_mask = torch.arange(60) < 40
    data.val_mask = ~data.train_mask
    model = GCN(0.1)
    return model, torch.optim.Adam(model.parameters(), lr=0.02), data


def masked_step(model, data):
    mask = data.train_mask if model.training else data.val_mask
    return treadle.Output(F.cross_entropy(model(data)[mask], data.node_y[mask]), count=mask.sum())


def one_graph_job(*callbacks):
    model, optimizer, data = one_graph()
    trainer = treadle.Trainer(model, optimizer, step=masked_step, callbacks=callbacks, **QUIET)
    return treadle.Job(trainer, [data], [data], epochs=9, validate_every=3, best=None)


def test_one_graph_with_masks_equals_a_plain_loop():
    model, optimizer, data = one_graph()
    for epoch in range(9):
        for batch in epoch_of([data], epoch):
            plain_step(optimizer, masked_step(model, batch).loss)

    ours = one_graph_job()
    history = ours.fit()
    assert_equal(weights_of(ours.trainer.model), weights_of(model))
    assert_close(history["valid_loss"][-1], masked_step(model.eval(), data).loss.item())


@promises
def test_one_graph_with_masks(promise):
    promise(one_graph_job)
