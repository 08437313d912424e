"""Data that are too many, too uneven or too random for one tensor give what tensors would."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from cases import mlp, problem
from hypothesis import given
from hypothesis import strategies as st
from oracles import relative_error
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

import sigmahat as sh
from sigmahat.core.reading import as_batches
from sigmahat.core.streams import Stream

same = partial(torch.testing.assert_close, rtol=2e-3, atol=1e-5)


class Flowing(IterableDataset):
    def __init__(self, *parts):
        self.parts = parts

    def __iter__(self):
        return zip(*self.parts, strict=True)


class Jittered(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row] + torch.randn(self.x.shape[1]), self.y[row]


def jittering(rows):
    x, y = default_collate(rows)
    return x + torch.randn_like(x), y


class Tagger(nn.Module):
    def __init__(self, pooled=False):
        super().__init__()
        self.table, self.head, self.pooled = nn.Embedding(6, 3), nn.Linear(3, 4), pooled

    def forward(self, input_ids, attention_mask):
        tokens = self.table(input_ids).tanh() * attention_mask[..., None]
        context = tokens.sum(1) / attention_mask.sum(1, keepdim=True)
        return {"logits": self.head(context if self.pooled else tokens + context[:, None])}


def texts(count, pooled):
    ids = [torch.randint(6, (int(length),)) for length in torch.randint(1, 9, (count,))]
    return [{"input_ids": each, "labels": each[0] % 4 if pooled else each % 4} for each in ids]


def padded(rows):
    ids, labels = ([row[key] for row in rows] for key in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([each * 0 + 1 for each in ids], batch_first=True),
        "labels": pad_sequence(labels, True, -100) if labels[0].ndim else torch.stack(labels),
        "text": ["as it was written"] * len(rows),
    }


@given(
    st.sampled_from([TensorDataset, Flowing]),
    st.integers(1, 9),
    st.integers(0, 400),
    st.lists(st.integers(0, 19), min_size=1),
)
def test_any_rows_can_be_read_again(kind, batch_size, room, rows):
    x, rows = torch.arange(40.0).view(20, 2), torch.tensor(rows)
    data = as_batches(DataLoader(kind(x, torch.arange(20)), batch_size), room)
    for span, batch in data.batches(5, rows):
        assert batch.inputs.equal(x[rows[span]])
        assert len(batch) <= 5
    assert span.stop == len(rows)
    assert sorted(data.drawn(rows).targets.tolist()) == sorted(rows.tolist())


@pytest.mark.parametrize("kind", [TensorDataset, Flowing])
@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_a_stream_gives_what_its_tensors_give(kind, likelihood):
    model, x, y = problem(likelihood)
    stream = as_batches(DataLoader(kind(x, y), 7), room=0)
    assert isinstance(stream, Stream)
    given = {
        "likelihood": likelihood,
        "groups": torch.arange(60) % 11,
        "sample_weight": x[:, 0].abs(),
    }
    names = ["refit", "jackknife", "hessian"]
    fits = [sh.Delta.fit(model, e, estimator=names, l2=0.1, **given) for e in (stream, (x, y))]
    for name in names:
        same(*(each.using(estimator=name).predict(x).total_std for each in fits))
    make, recipe = partial(mlp, model[2].out_features), {"members": 2, "resample": True, "steps": 8}
    boots = (sh.Ensemble.fit(make, each, **given, **recipe) for each in (stream, (x, y)))
    same(*(each.predict(x).total_std for each in boots))


@pytest.mark.parametrize("pooled", [True, False])
def test_batches_padded_to_their_own_length_give_what_one_padding_gives(pooled):
    model, train, new = Tagger(pooled), texts(30, pooled), texts(40, pooled)
    loader, unseen = (
        DataLoader(e, 4, True, collate_fn=padded, drop_last=True) for e in (train, new)
    )
    settings = {"likelihood": "categorical", "l2": 0.1, "estimator": "jackknife"}
    streamed, whole = (sh.Delta.fit(model, e, **settings) for e in (loader, padded(train)))
    p, q = streamed.predict(unseen), whole.predict(everything := padded(new))
    real = everything["labels"] >= 0
    same(p.epistemic_std[real], q.epistemic_std[real])
    assert sh.quality(streamed, unseen) == pytest.approx(sh.quality(whole, everything), rel=1e-3)
    make, recipe = partial(Tagger, pooled), {"members": 2, "steps": 6, "batch_size": 8}
    fits = (
        sh.Hybrid.fit(make, e, likelihood="categorical", **recipe) for e in (loader, padded(train))
    )
    same(*(each.predict(everything).mean[real] for each in fits))


@pytest.mark.parametrize("where", ["data set", "collate_fn"])
def test_augmentation_is_drawn_afresh_and_is_not_taken_for_noise(where):
    """With unit noise on the input, the best slope is a half. One frozen draw would give a slope
    that varies four times as much from one resample to the next."""
    x = torch.randn(64, 1).sign()
    y = x + 0.4 * torch.randn(64, 1)
    loader = (
        DataLoader(Jittered(x, y), 16)
        if where == "data set"
        else DataLoader(TensorDataset(x, y), 16, collate_fn=jittering)
    )
    seen = []

    class Watching(nn.Linear):
        def forward(self, x):
            seen.extend(x.flatten().tolist() * self.training)
            return super().forward(x)

    before = torch.get_rng_state()
    sh.Ensemble.fit(
        lambda: Watching(1, 1), loader, likelihood="gaussian", noise=1, members=1, steps=5
    )
    assert len(set(seen)) >= 5 * 64
    assert torch.get_rng_state().equal(before)
    model = nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(float((x * y).mean() / 2))
    truth = (x * y).std() / 2 / 8
    std = sh.Delta.fit(model, loader, likelihood="gaussian").predict(x[:1]).epistemic_std
    assert relative_error(std, truth) < 0.25


LARGE = """
import resource, torch, sigmahat as sh
from torch import nn

class Large(torch.utils.data.Dataset):
    def __len__(self): return self.count
    def __getitem__(self, row): return torch.full((4, 10_000), row % 7 + self.shift), row % 2

def peak(count):
    train, held = Large(), Large()
    vars(train).update(count=count, shift=0.5), vars(held).update(count=count, shift=0.25)
    model = nn.Sequential(nn.MaxPool1d(1, 5000), nn.Flatten(), nn.Linear(8, 2))
    delta = sh.Delta.fit(model, train, likelihood="categorical", memory_gb=0.04)
    sh.quality(sh.calibrate(delta, held), held)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

torch.set_num_threads(1)
before = peak(200)
print((peak(2500) - before) * 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's units")
def test_ten_times_the_budget_fits_in_the_budget():
    result = subprocess.run([sys.executable, "-c", LARGE], capture_output=True, text=True)
    assert not result.returncode, result.stderr
    assert int(result.stdout) < 0.04e9
