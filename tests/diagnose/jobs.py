"""Jobs with one mistake planted in each, and healthy ones of many kinds."""

import functools
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, AdamW, lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

import treadle
from treadle import Loader, per_epoch, per_step
from treadle.data import Arrays, ByLength, Pad, RandomFlip, Stream, Weighted, split


def points(count=320, classes=4, width=10):
    x = torch.randn(count, width)
    return x, x[:, :classes].argmax(1)


def amounts(count=320):
    x = torch.randn(count, 10)
    return x, x[:, :1] * 2 - x[:, 1:2] + 0.3 * torch.randn(count, 1)


def mlp(*last, inputs=10, outputs=4, middle=()):
    return nn.Sequential(nn.Linear(inputs, 32), *middle, nn.ReLU(), nn.Linear(32, outputs), *last)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Mapped(torch.utils.data.Dataset):
    def __init__(self, dataset, function):
        self.dataset, self.function = dataset, function

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        x, y = self.dataset[index]
        return self.function(x), y


class Flowing(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


def jittered(x):
    return x + 0.1 * torch.randn_like(x)


def job(model=None, data=None, loss=None, *, lr=1e-2, optimizer=None, schedule=None, train=None, valid=None, **options):
    """`optimizer`, `schedule`, `train` and `valid` are functions, of what each is made from."""
    model = mlp() if model is None else model
    dataset = Arrays(*points()) if data is None else Arrays(*data) if type(data) is tuple else data
    train_set, valid_set = split(dataset, 0.2)
    made = AdamW(model.parameters(), lr) if optimizer is None else optimizer(model)
    loss = None if "step" in options else loss or nn.CrossEntropyLoss()
    trainer = treadle.Trainer(
        model, made, loss, scheduler=schedule and schedule(made), **{"device": "cpu", "progress": False} | options
    )
    train = Loader(train_set, 16, shuffle=True) if train is None else train(train_set)
    return treadle.Job(trainer, train, Loader(valid_set, 32) if valid is None else valid(valid_set), epochs=10)


def changed(function, make=points, **options):
    return job(data=function(*make()), **options)


def with_value(tensor, value, rows=slice(None, None, 3)):
    tensor[rows] = value
    return tensor


def by_label(x, y):
    return x[y.argsort()], y.sort().values


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = [nn.Linear(10, 32)], nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.layers[0](x).relu())


class Spare(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = mlp(), nn.Linear(4, 4)

    def forward(self, x):
        return self.used(x)


def zeroed(model):
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def step_of(loss):
    return lambda model, batch: loss(model(batch[0]), batch[1])


def copies():
    x, y = points()
    return job(data=(x, y), valid=lambda _: Loader(TensorDataset(x[:64].clone(), y[:64].clone()), 32))


def overlapping():
    data = Mapped(Arrays(*points()), lambda x: x)
    made = job()
    made.train, made.valid = Loader(Subset(data, range(260)), 16, True), Loader(Subset(data, range(250, 320)), 16)
    return made


def cut_in_two():
    x, y = by_label(*points(800))
    made = job()
    made.train, made.valid = Loader(Arrays(x[:560], y[:560]), 16, True), Loader(Arrays(x[560:], y[560:]), 16)
    return made


def flat(x, y):
    return x, y.squeeze(1)


def oversampled(x, y):
    rows = torch.randint(len(x) // 3, (len(x),))
    return x[rows], y[rows]


def one_class_held_out():
    x, y = by_label(*points(150, 3))
    return job(
        train=lambda _: Loader(Arrays(x[:120], y[:120]), 16, True), valid=lambda _: Loader(Arrays(x[120:], y[120:]))
    )


def named_fields(x, y):
    step = step_of(F.cross_entropy)
    return job(data=Arrays(a=x, b=with_value(y, 4, 200)), step=lambda model, batch: step(model, list(batch.values())))


def masks(model, batch):
    return (model(batch[0]).view(-1, 1, 2, 2) - batch[0][:, :4].view(-1, 2, 2)).square().mean()


def padded_tokens():
    tokens = torch.randint(20, (320, 6))
    labels = tokens.where(torch.arange(6) < torch.randint(1, 7, (320, 1)), -100)
    return job(Recurrent(), (tokens, labels), step=step_of(F.cross_entropy), accumulate=2)


REGRESSION = {"make": amounts, "loss": nn.MSELoss()}
BINARY = {"make": functools.partial(points, classes=2), "loss": nn.BCEWithLogitsLoss()}


# Those that `fit` warns of.
def from_table(name, cell, last=""):
    """A job on a table of two measurements, a class, and the column `name`. `cell` makes that from a row's number."""
    rows = [f"{cell(k)},{a},{b},{'ab'[a > b]}" for k, (a, b) in enumerate(torch.randint(99, (160, 2)).tolist())]
    Path("t.csv").write_text("\n".join([f"{name},a,b,kind", *rows, last]))
    with warnings.catch_warnings(action="ignore"):
        table = treadle.data.Table("t.csv", "kind", standardize=True)
        return job(nn.Sequential(nn.Linear(len(table.feature_names), 32), nn.ReLU(), nn.Linear(32, 2)), table)


CHEAP = [
    ("params-not-optimized", lambda: job(optimizer=lambda model: AdamW(model[2].parameters(), 0.01))),
    ("params-not-optimized", lambda: job(Listed())),
    ("softmax-twice", lambda: job(mlp(nn.Softmax(1)))),
    ("softmax-twice", lambda: job(mlp(nn.Softmax(1)), step=step_of(F.cross_entropy))),
    ("softmax-twice", lambda: job(mlp(nn.Softmax(1)), loss=nn.NLLLoss())),
    ("softmax-twice", lambda: job(torch.compile(mlp(nn.Softmax(1)), backend="aot_eager"))),
    (
        "softmax-twice",
        lambda: changed(lambda x, y: (x, y[:, None].float()), model=mlp(nn.Sigmoid(), outputs=1), **BINARY),
    ),
    ("shape-broadcast", lambda: changed(flat, model=mlp(outputs=1), **REGRESSION)),
    ("shape-broadcast", lambda: changed(flat, amounts, model=mlp(outputs=1), loss=lambda a, b: ((a - b) ** 2).mean())),
    ("shape-broadcast", lambda: changed(lambda x, y: (x, y.float()), model=mlp(outputs=1), **BINARY)),
    ("label-range", lambda: changed(lambda x, y: (x, y + 1))),
    ("label-range", lambda: changed(lambda x, y: (x, 2.0 * y[:, None] - 1), model=mlp(outputs=1), **BINARY)),
    ("nonfinite-input", lambda: changed(lambda x, y: (with_value(x, torch.nan), y))),
    ("input-scale", lambda: changed(lambda x, y: (x * 255, y))),
    ("input-scale", lambda: changed(lambda x, y: (x / 255**2, y))),
    ("unshuffled", lambda: job(train=lambda data: Loader(data, 16))),
    ("unshuffled", lambda: job(train=lambda data: DataLoader(data, 16))),
    ("valid-shuffled", lambda: job(valid=lambda data: Loader(data, 16, shuffle=True))),
    ("valid-shuffled", lambda: job(valid=lambda data: {"a": DataLoader(data, 16, shuffle=True)})),
    ("leak", overlapping),
    ("uncounted-padding", padded_tokens),
    ("batch-of-one", lambda: job(mlp(middle=[nn.BatchNorm1d(32)]), train=lambda data: Loader(data, 17, True))),
    ("batch-of-one", lambda: job(mlp(middle=[nn.BatchNorm1d(32)]), train=lambda data: Loader(data, shuffle=True))),
    ("lr-collapses", lambda: job(schedule=lambda o: per_step(lr_scheduler.StepLR(o, 3, 0.1)))),
    ("lr-collapses", lambda: job(schedule=lambda o: per_step(lr_scheduler.LambdaLR(o, lambda epoch: 0.9**epoch)))),
    ("lr-collapses", lambda: job(schedule=lambda o: per_step(lr_scheduler.CosineAnnealingLR(o, 10)))),
    ("schedule-length", lambda: job(schedule=lambda o: per_step(lr_scheduler.CosineAnnealingLR(o, 100)))),
]
PLANTED = [
    *CHEAP,
    ("identifier", lambda: from_table("Unnamed: 0", str)),
    ("date-column", lambda: from_table("sold", lambda k: 20240101 + k % 28)),
    ("summary-row", lambda: from_table("shop", lambda k: "NS"[k % 2], last="Average,0,0,a")),
    ("two-spellings", lambda: from_table("smokes", lambda k: ["yes", "no", "no."][k % 3])),
    ("decimal-mark", lambda: from_table("c,answers", lambda k: f'1.{k % 9}25,"1,{2 + k % 3}"')),
    ("softmax-twice", lambda: job(loss=nn.NLLLoss())),
    ("softmax-twice", lambda: job(mlp(nn.Sigmoid(), Apply(lambda x: x[:, :4])))),
    ("shape-broadcast", lambda: job(step=masks)),
    ("label-range", lambda: named_fields(*points())),
    ("leak", lambda: changed(oversampled)),
    ("sorted-labels", one_class_held_out),
    ("input-scale", lambda: job(valid=lambda data: Loader(Mapped(data, lambda x: 10 * x + 5), 32))),
    ("cannot-overfit", lambda: job(lr=10)),
    ("lr-collapses", lambda: job(schedule=lambda o: per_step(lr_scheduler.MultiStepLR(o, [5, 8], 0.2)))),
    (
        "schedule-length",
        lambda: job(schedule=lambda o: per_step(lr_scheduler.LambdaLR(o, lambda k: max(1 - k / 80, 0)))),
    ),
    ("no-gradient", lambda: job(Spare())),
    ("no-gradient", lambda: job(mlp(middle=[Apply(torch.Tensor.detach)]))),
    ("no-gradient", lambda: job(mlp(Apply(torch.Tensor.detach)))),
    ("no-gradient", lambda: job(zeroed(mlp()))),
    ("weights-unchanged", lambda: job(lr=0)),
    ("weights-unchanged", lambda: job(lr=1e-12)),
    ("cannot-overfit", lambda: changed(lambda x, y: (torch.ones_like(x), y))),
    ("cannot-overfit", lambda: job(mlp(middle=[Apply(lambda x: x.mean(0).expand_as(x))]))),
    ("cannot-overfit", lambda: job(loss=lambda a, b: -F.cross_entropy(a, b))),
    ("cannot-overfit", lambda: changed(lambda x, y: (x, y + 500), model=mlp(nn.Tanh(), outputs=1), **REGRESSION)),
    ("cannot-overfit", lambda: job(optimizer=lambda model: SGD(model.parameters(), 100))),
    ("cannot-overfit", lambda: job(lr=1e-7)),
    ("label-range", lambda: changed(lambda x, y: (x, with_value(y, 4, 77)))),
    ("nonfinite-input", lambda: changed(lambda x, y: (with_value(x, torch.inf, 77), y))),
    ("sorted-labels", lambda: changed(by_label, train=lambda data: Loader(data, 16))),
    ("sorted-labels", lambda: job(train=lambda _: Loader(Flowing(*by_label(*points())), 16))),
    ("sorted-labels", cut_in_two),
    ("valid-random", lambda: job(data=Mapped(Arrays(*points()), jittered))),
    ("valid-random", lambda: job(valid=lambda data: Loader(data, 8, batch_transform=lambda b: (jittered(b[0]), b[1])))),
    ("leak", copies),
    ("schedule-length", lambda: job(schedule=lambda o: per_epoch(lr_scheduler.CosineAnnealingLR(o, 160)))),
    ("schedule-length", lambda: job(schedule=lambda o: lr_scheduler.OneCycleLR(o, 0.01, 160), accumulate=4)),
    ("schedule-length", lambda: job(schedule=lambda o: lr_scheduler.OneCycleLR(o, 0.01, 150))),
    ("random-in-eval", lambda: job(mlp(middle=[Apply(lambda x: F.dropout(x, 0.2))]))),
    ("random-in-eval", lambda: job(mlp(middle=[Apply(lambda x: x * (torch.rand_like(x) > 0.2))]))),
]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.cell, self.head = nn.Embedding(20, 16), nn.GRU(16, 16, batch_first=True), nn.Linear(16, 20)

    def forward(self, tokens):
        return self.head(self.cell(self.embedding(tokens))[0]).transpose(1, 2)


def language_model():
    lines = [((torch.arange(int(torch.randint(4, 12, ()))) * (k % 3 + 1) + k) % 20) for k in range(300)]
    pad = Pad({0: 0, 1: -100}, mask=None)
    return job(
        Recurrent(),
        [(line[:-1], line[1:]) for line in lines],
        train=lambda data: Loader(data, batch_sampler=ByLength([len(x) for x, _ in data], 16), collate_fn=pad),
        valid=lambda data: Loader(data, 16, collate_fn=pad),
    )


def transformer():
    import transformers

    config = transformers.GPT2Config(
        vocab_size=50, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return job(
        transformers.GPT2LMHeadModel(config),
        Arrays(input_ids=torch.randint(50, (200, 16))),
        lr=5e-5,
        step=lambda model, batch: model(**batch, labels=batch["input_ids"]).loss,
        schedule=lambda o: per_step(transformers.get_linear_schedule_with_warmup(o, 20, 100)),
    )


def frozen_backbone():
    model = mlp(middle=[nn.BatchNorm1d(32), nn.Dropout()])
    model[:3].requires_grad_(False).eval()
    return job(model, optimizer=lambda model: AdamW(model[-1].parameters(), 1e-3))


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(32, 4), zeroed(nn.Linear(4, 32))

    def forward(self, x):
        return x + self.up(self.down(x))


class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(), mlp(inputs=2, outputs=10)

    def forward(self, x):
        mean, spread = self.encoder(x).chunk(2, 1)
        divergence = (mean**2 + spread.exp() - spread - 1).mean() / 2
        return F.mse_loss(self.decoder(mean + torch.randn_like(mean) * (spread / 2).exp()), x) + divergence


def ranking(model, batch):
    scores, truth = model(batch[0]).squeeze(1), batch[1].squeeze(1)
    return F.softplus(-(scores[:, None] - scores) * (truth[:, None] - truth).sign()).mean()


def masked(preds, targets):
    known = ~targets.isnan()
    return F.mse_loss(preds[known], targets[known])


def one_dataset_two_samplers():
    data, made = Arrays(*points()), job()
    made.train, made.valid = (
        DataLoader(data, 16, sampler=SubsetRandomSampler(r)) for r in (range(256), range(256, 320))
    )
    return made


def few_possible_examples():
    x = torch.randint(2, (600, 8)).float()
    return job(mlp(inputs=8), (x, x[:, :3].sum(1).long()))


def pixels():
    images = torch.randint(256, (200, 1, 6, 6), dtype=torch.uint8)
    model = nn.Sequential(RandomFlip(), Apply(lambda x: x / 255), nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.Flatten())
    return job(model.append(nn.LazyLinear(2)), (images, (images[:, 0, 0].sum(1) > 765).long()), lr=1e-3)


def shard(seed):
    x = torch.randn(100, 10, generator=torch.Generator().manual_seed(seed))
    return zip(x, x[:, :4].argmax(1), strict=True)


def trained_already():
    made = job(loss=nn.CrossEntropyLoss(label_smoothing=0.2), ema=0.9)
    made.fit()
    return made


def sparse():
    model = nn.Sequential(nn.EmbeddingBag(50, 4, sparse=True))
    return job(
        model, (torch.randint(50, (300, 5)), torch.randint(4, (300,))), optimizer=lambda m: SGD(m.parameters(), 0.1)
    )


def penalised(model, batch):
    x = batch[0].requires_grad_()
    loss = F.cross_entropy(model(x), batch[1])
    return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


def seldom(model, batch):
    scores = model.used(batch[0])
    return F.cross_entropy(model.spare(scores) if (batch[0][:, 9] == 3).any() else scores, batch[1])


def preferring(model, batch):
    scores, truth = model(batch[0]), batch[1]
    return F.binary_cross_entropy_with_logits(scores[1:] - scores[:-1], (truth[1:] > truth[:-1]).float())


def with_one_marked(x, y):
    x[split(range(len(x)))[0].indices[7], 9] = 3
    return x, y


HEALTHY = {
    "gradient penalty": lambda: job(step=penalised, valid=lambda _: None),
    "seldom used head": lambda: changed(with_one_marked, model=Spare(), step=seldom),
    "bias that cancels": lambda: job(mlp(outputs=1), amounts(), step=preferring),
    "variational under a loss_fn": lambda: job(Variational(), loss=lambda value, _: value),
    "classifier": job,
    "regression": lambda: job(mlp(outputs=1), amounts(), nn.MSELoss()),
    "linear regression on noise": lambda: job(
        nn.Linear(10, 1), (torch.randn(320, 10), torch.randn(320, 1)), nn.MSELoss()
    ),
    "large targets": lambda: changed(lambda x, y: (x, 100 * y + 1000), model=mlp(outputs=1), **REGRESSION),
    "missing targets": lambda: changed(
        lambda x, y: (x, with_value(y, torch.nan)), amounts, model=mlp(outputs=1), loss=masked
    ),
    "binary": lambda: changed(lambda x, y: (x, y[:, None].float()), model=mlp(outputs=1), **BINARY),
    "log_softmax": lambda: job(mlp(nn.LogSoftmax(1)), loss=nn.NLLLoss()),
    "slow SGD": lambda: job(optimizer=lambda model: SGD(model.parameters(), 1e-3)),
    "brisk SGD": lambda: job(optimizer=lambda model: SGD(model.parameters(), 0.3, momentum=0.9)),
    "fine-tuning rate": lambda: job(lr=1e-5),
    "language model": language_model,
    "transformer": transformer,
    "weighted sampler": lambda: changed(
        by_label, train=lambda d: Loader(d, 16, sampler=Weighted.balanced([int(y) for _, y in d]))
    ),
    "rare class": lambda: changed(lambda x, _: (x, (x[:, 0] > 2).long())),
    "frozen backbone": frozen_backbone,
    "heavy dropout": lambda: job(mlp(middle=[nn.Dropout(0.9)]), lr=1e-3),
    "noisy labels": lambda: changed(lambda x, y: (x, y[torch.randperm(len(y))]), lr=1e-3),
    "label smoothing": lambda: job(loss=nn.CrossEntropyLoss(label_smoothing=0.5)),
    "adapter that starts at zero": lambda: job(mlp(middle=[Adapter()])),
    "variational": lambda: job(Variational(), step=lambda model, batch: model(batch[0])),
    "ranking": lambda: job(mlp(outputs=1)[:2].append(nn.Linear(32, 1, bias=False)), amounts(), step=ranking),
    "augmented training": lambda: job(train=lambda data: Loader(Mapped(data, jittered), 16, shuffle=True)),
    "two samplers": one_dataset_two_samplers,
    "few possible examples": few_possible_examples,
    "pixels scaled by the model": pixels,
    "stream": lambda: job(train=lambda _: Loader(Stream(range(4), shard, shuffle=True), 16)),
    "list of batches": lambda: job(train=lambda data: list(Loader(data, 16, shuffle=True))),
    "warm-up from zero": lambda: job(schedule=lambda o: per_step(lr_scheduler.LambdaLR(o, lambda k: min(k / 50, 1)))),
    "restarts": lambda: job(schedule=lambda o: per_step(lr_scheduler.CosineAnnealingWarmRestarts(o, 54))),
    "one cycle": lambda: job(schedule=lambda o: lr_scheduler.OneCycleLR(o, 0.01, 80), accumulate=2, clip_norm=1),
    "plateau": lambda: job(schedule=lr_scheduler.ReduceLROnPlateau),
    "fp16": lambda: job(precision="fp16"),
    "sparse": sparse,
    "trained already": trained_already,
}
