"""Small models that make their own data, and a training loop."""

import threading

import torch
from torch import nn
from torch.nn import functional

import thinwire

# Small enough to compress these models' matrices.
RANK_2 = thinwire.PowerSGD(rank=2)

_seeding = threading.Lock()


class Net(nn.Module):
    @classmethod
    def make(cls, seed=0):
        with _seeding:
            torch.manual_seed(seed)
            return cls()

    @classmethod
    def batch(cls, rank, step):
        return cls.draw(torch.Generator().manual_seed(1000 * step + rank))


class Mlp(Net):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(24, 32)
        self.second = nn.Linear(32, 32)
        self.head = nn.Linear(32, 4)
        self.gain = nn.Parameter(torch.tensor(1.0))

    @staticmethod
    def draw(random):
        x = torch.randn(16, 24, generator=random)
        return x, x[:, :4].argmax(1)

    def forward(self, x, y, skip_second=False):
        x = self.first(x.to(self.first.weight.dtype)).tanh()
        x = x if skip_second else self.second(x).tanh()
        return functional.cross_entropy((self.gain * self.head(x)).float(), y)


class ConvNet(Net):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 12, 3, bias=False), nn.BatchNorm2d(12), nn.Tanh()),
            *(nn.Conv2d(12, 16, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 4)),
        )

    @staticmethod
    def draw(random):
        x = torch.randn(8, 3, 6, 6, generator=random)
        return x, x[:, 0, 2, :4].argmax(1)

    def forward(self, x, y):
        return functional.cross_entropy(self.layers(x), y)


class Transformer(Net):
    """Its embedding and head are tied."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(40, 16)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(16, 2, 32, 0, "gelu", batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(16, 40, bias=False)
        self.head.weight = self.embedding.weight

    @staticmethod
    def draw(random):
        x = torch.randint(40, (4, 6), generator=random)
        return x, (x + 1) % 40

    def forward(self, x, y):
        return functional.cross_entropy(self.head(self.blocks(self.embedding(x))).mT, y)


class Lookup(Net):
    """Its embedding's gradient is sparse."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(40, 16, sparse=True)
        self.head = nn.Linear(16, 40)

    draw = staticmethod(Transformer.draw)

    def forward(self, x, y):
        return functional.cross_entropy(self.head(self.embedding(x)).mT, y)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def adamw(parameters):
    # A large eps, or a gradient that is nothing but rounding would take a whole step.
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-4)


def wrap(model, optimizer=adamw, compression=RANK_2, **options):
    options.setdefault("timeout", 60)
    return thinwire.DistributedOptimizer(
        optimizer(model.parameters()), model, compression=compression, **options
    )


def train(model, opt, ranks, steps):
    """Steps on the mean loss of the ranks' batches. With several, it stands for a whole job."""
    ranks = [ranks] if isinstance(ranks, int) else ranks
    batch = getattr(model, "module", model).batch
    for step in range(steps) if isinstance(steps, int) else steps:
        opt.zero_grad()
        for rank in ranks:
            (model(*batch(rank, step)) / len(ranks)).backward()
        opt.step()
    return weights(model)


def weights(model):
    plain = getattr(model, "module", model)
    return {name: tensor.clone() for name, tensor in plain.state_dict().items()}


def assert_close(got, want, tolerance=2e-5):
    torch.testing.assert_close(got, want, rtol=0, atol=tolerance)


def assert_same(first, *others):
    for other in others:
        assert_close(first, other, 0)
