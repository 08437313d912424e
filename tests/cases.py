"""Small models and data that the tests share."""

import torch
from torch import nn
from torch.nn import functional as F

WIDTHS = {"categorical": 3, "bernoulli": 1, "gaussian": 2, "heteroscedastic": 4}


def mlp(outputs=3, inputs=4, hidden=6):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs))


def targets(likelihood, count):
    if likelihood == "categorical":
        return torch.randint(3, (count,))
    if likelihood == "bernoulli":
        return torch.randint(2, (count, 1)).float()
    return torch.randn(count, 2)


def problem(likelihood="categorical", count=60):
    return mlp(WIDTHS[likelihood]), torch.randn(count, 4), targets(likelihood, count)


class Wired(nn.Module):
    """Named layers, and a function that connects them."""

    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.wiring(self, x)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 2), nn.Linear(6, 3)

    def forward(self, values, kind):
        return self.head(torch.cat([values, self.table(kind)], 1))


def _conv(layer, features):
    return nn.Sequential(layer, nn.Tanh(), nn.Flatten(), nn.Linear(features, 3))


def _batch_norm():
    norm = nn.BatchNorm2d(3)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    layers = [nn.Conv2d(2, 3, 3), norm, nn.ReLU(), nn.Dropout(0.5), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(3, 3))


def _tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))
    model[2].weight = model[0].weight
    return model


def _frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def _two_layers(wiring):
    return lambda: Wired(wiring, a=nn.Linear(4, 4), b=nn.Linear(4, 3))


def _recurrent(kind):
    layers = {"rnn": kind(4, 3, batch_first=True), "head": nn.Linear(3, 3)}
    return Wired(lambda m, x: m.head(m.rnn(x)[0][:, -1]), **layers)


def _attention():
    layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    return Wired(lambda m, x: m.head(m.layer(x).mean(1)), layer=layer, head=nn.Linear(4, 3))


def _branching(m, x):
    return torch.stack([m.b(m.a(row).tanh()) if row[0] > 0 else m.b(row) for row in x])


def vectors(n):
    return torch.randn(n, 4)


def sequences(n):
    return torch.randn(n, 7, 4)


def images(n):
    return torch.randn(n, 2, 6, 5)


def pairs(n):
    return vectors(n), torch.randint(5, (n,))


# Name: how to make the model (3 logits), how to make n inputs, and its derivative path
# (None where that depends on torch's kernels).
ARCHITECTURES = {
    "mlp": (mlp, vectors, "taped"),
    "no bias": (lambda: nn.Linear(4, 3, bias=False), vectors, "taped"),
    "batch norm and dropout": (_batch_norm, images, "taped"),
    "layer norm": (
        lambda: nn.Sequential(mlp(5), nn.LayerNorm(5), nn.Linear(5, 3)),
        vectors,
        "taped",
    ),
    "group norm": (lambda: _conv(nn.GroupNorm(1, 2), 60), images, "taped"),
    "embedding": (
        lambda: _conv(nn.Embedding(6, 2, padding_idx=0), 8),
        lambda n: torch.randint(6, (n, 4)),
        "taped",
    ),
    "attention": (_attention, sequences, "vectorised"),
    "residual": (_two_layers(lambda m, x: m.b(x + m.a(x).tanh())), vectors, "taped"),
    "in-place relu": (_two_layers(lambda m, x: m.b(m.a(x).relu_())), vectors, "taped"),
    "in-place on a sequence": (
        _two_layers(lambda m, x: m.b(m.a(x).relu_().mean(1))),
        sequences,
        "taped",
    ),
    "time first": (
        _two_layers(lambda m, x: m.b(m.a(x.transpose(0, 1)).tanh().mean(0))),
        sequences,
        "vectorised",
    ),
    "strided": (lambda: _conv(nn.Conv2d(2, 2, (3, 2), stride=(2, 1)), 16), images, "taped"),
    "padded": (lambda: _conv(nn.Conv2d(2, 1, 3, padding=(1, 0)), 18), images, "taped"),
    "padded to the same": (lambda: _conv(nn.Conv2d(2, 1, 3, padding="same"), 30), images, "taped"),
    "reflected": (
        lambda: _conv(nn.Conv2d(2, 1, 3, padding=1, padding_mode="reflect"), 30),
        images,
        "taped",
    ),
    "dilated": (lambda: _conv(nn.Conv2d(2, 3, 3, dilation=2), 6), images, "taped"),
    "grouped": (lambda: _conv(nn.Conv2d(2, 2, 4, groups=2), 12), images, "taped"),
    "transposed": (lambda: _conv(nn.ConvTranspose2d(2, 1, 2), 42), images, "taped"),
    "1-d convolution": (lambda: _conv(nn.Conv1d(7, 2, 2, padding=1), 10), sequences, "taped"),
    "view": (
        lambda: Wired(
            lambda m, x: m.b(F.max_pool2d(m.a(x), 2).view(-1, 6)),
            a=nn.Conv2d(2, 3, 3),
            b=nn.Linear(6, 3),
        ),
        images,
        "taped",
    ),
    "tied weights": (_tied, vectors, "taped"),
    "called twice": (_two_layers(lambda m, x: m.b(m.a(m.a(x).tanh()).tanh())), vectors, "taped"),
    "weight used outside": (
        _two_layers(lambda m, x: m.b(m.a(x).tanh() @ m.a.weight)),
        vectors,
        "vectorised",
    ),
    "unused layer": (_two_layers(lambda m, x: m.b(x)), vectors, "taped"),
    "gru": (lambda: _recurrent(nn.GRU), sequences, "one_by_one"),
    "lstm": (lambda: _recurrent(nn.LSTM), sequences, None),
    "control flow": (_two_layers(_branching), vectors, "one_by_one"),
    "frozen": (_frozen, vectors, "taped"),
    "tuple inputs": (TwoInputs, pairs, "taped"),
    "dict inputs": (
        TwoInputs,
        lambda n: dict(zip(("values", "kind"), pairs(n), strict=True)),
        "taped",
    ),
}


@torch.no_grad()
def kill(producer, consumer, units, size=1e-30):
    """Make some units dead, as a strong L2 penalty would."""
    producer.weight[units] *= size
    producer.bias[units] *= size
    consumer.weight.view(len(consumer.weight), len(producer.weight), -1)[:, units] *= size


def flat(network):
    return torch.cat([tensor.flatten().double().cpu() for tensor in network.state_dict().values()])


def trained(model, x, y, loss, steps=300, rate=0.02, batch=None):
    """By a plain AdamW loop, which has no L2 term in its objective."""
    optimiser = torch.optim.AdamW(model.parameters(), rate, fused=True)
    for _ in range(steps):
        rows = torch.randint(len(y), (batch,)) if batch else slice(None)
        optimiser.zero_grad()
        loss(model(x[rows]), y[rows]).backward()
        optimiser.step()
    return model.eval()
