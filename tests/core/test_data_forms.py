"""Each form of the data gives what plain float tensors give, or is refused with a remedy."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from cases import TwoInputs, Wired, flat, mlp, problem, targets
from oracles import Oracle, relative_error
from scipy import sparse
from torch import nn
from torch.nn.utils import rnn
from torch.utils.data import DataLoader, TensorDataset

import sigmahat as sh
from sigmahat.core.reading import as_batches, input_batches

fit_delta = partial(sh.Delta.fit, likelihood="categorical", l2=0.05, estimator="ggn", rank=10_000)
fit_ensemble = partial(sh.Ensemble.fit, likelihood="categorical", members=2, steps=5, device="cpu")

FRAME = pd.DataFrame({"size": [0.5, 2.0, 3.0], "count": [1, 2, 3], "kind": list("aba")})
ENCODED = torch.tensor([[0.5, 1, 1, 0], [2, 2, 0, 1], [3, 3, 1, 0]], dtype=torch.float64)


@pytest.mark.parametrize(
    "inputs",
    [
        pd.get_dummies(FRAME),
        pd.get_dummies(FRAME).convert_dtypes(),
        pd.get_dummies(FRAME).to_numpy(),
        ENCODED.tolist(),
        ENCODED.to_sparse(),
        sparse.csr_array(ENCODED.numpy()),
    ],
    ids=["dummies", "nullable", "objects", "lists", "sparse", "scipy"],
)
def test_tables_become_their_numbers(inputs):
    assert next(input_batches(inputs)).equal(ENCODED)


def test_text_and_missing_cells_are_named():
    with pytest.raises(TypeError, match="these columns are not: 'kind'"):
        next(input_batches(FRAME))
    with pytest.raises(ValueError, match="Row 1 of the inputs holds NaN"):
        next(input_batches(pd.DataFrame({"a": pd.array([1, None]), "b": [True, False]})))


@pytest.mark.parametrize("count", [1, 2, 3, 20])
@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: list(zip(x, y, strict=True)),
        lambda x, y: zip(x.numpy(), y.tolist(), strict=True),
        lambda x, y: [list(pair) for pair in zip(x.tolist(), y.tolist(), strict=True)],
    ],
)
def test_a_list_of_pairs_is_a_data_set(form, count):
    _, x, y = problem(count=count)
    examples = as_batches(form(x, y))
    assert examples.inputs.float().equal(x)
    assert examples.targets.equal(y)
    assert next(input_batches(list(zip(x, y, strict=True)))).equal(x)


def two_inputs(count):
    return torch.randint(5, (count, 4)), torch.randint(5, (count,), dtype=torch.int8)


@pytest.mark.parametrize(
    ("make", "make_inputs", "converted"),
    [
        (mlp, lambda n: torch.randint(5, (n, 4)), torch.Tensor.float),
        (mlp, lambda n: torch.rand(n, 4) > 0.5, torch.Tensor.float),
        (TwoInputs, lambda n: (torch.randn(n, 4), two_inputs(n)[1]), lambda x: (x[0], x[1].long())),
        (TwoInputs, two_inputs, lambda x: (x[0].float(), x[1].long())),
    ],
    ids=["counts", "flags", "category codes", "both"],
)
def test_integers_take_the_type_that_the_model_needs(make, make_inputs, converted, tmp_path):
    model, x, y = make(), make_inputs(30), targets("categorical", 30)
    expected = Oracle(model, converted(x), y, "categorical", 0.05).std(converted(x), "ggn")
    fit_delta(model, (x, y)).save(tmp_path)
    assert relative_error(sh.load(tmp_path, model).predict(x).epistemic_std, expected) < 1e-5
    given, plain = (fit_ensemble(make, (each, y)) for each in (x, converted(x)))
    assert given.predict(x).mean.equal(plain.predict(converted(x)).mean)


def test_bytes_of_images_are_not_taken_for_scaled_pixels():
    model = nn.Sequential(nn.Flatten(), mlp())
    ensemble = sh.Ensemble.wrap([model], likelihood="categorical")
    with pytest.raises(TypeError, match="x / 255"):
        ensemble.predict(torch.randint(256, (5, 2, 2), dtype=torch.uint8))


def test_an_attention_mask_of_integers_is_not_added_to_the_scores():
    def attending(m, inputs):
        x, mask = m.layer(inputs[0]), inputs[1]
        return nn.functional.scaled_dot_product_attention(x, x, x, mask).mean(1)

    ensemble = sh.Ensemble.wrap([Wired(attending, layer=mlp())], likelihood="categorical")
    with pytest.raises(RuntimeError, match="attn_mask dtype"):
        ensemble.predict((torch.randn(5, 2, 4), torch.randint(2, (5, 2, 2))))


@pytest.mark.parametrize("fit", [partial(fit_delta, mlp()), partial(fit_ensemble, mlp)])
def test_parts_that_forward_does_not_take_are_named(fit):
    _, x, y = problem()
    with pytest.raises(TypeError, match=r"2 parts.*leave out weights"):
        fit(TensorDataset(x, y, torch.ones(60)))
    with pytest.raises(TypeError, match="'x', 'weight' neither by name"):
        fit(({"x": x, "weight": torch.ones(60)}, y))


@pytest.mark.parametrize("shape", [(3,), (4,), (7,), (2, 3, 3)])
@pytest.mark.parametrize("method", ["delta", "loaded delta", "ensemble"])
def test_one_example_without_a_batch_axis_is_named(method, shape, tmp_path):
    first = nn.Conv2d(2, 3, 3) if len(shape) > 1 else nn.Linear(*shape, *shape)
    model = nn.Sequential(first, nn.Flatten()) if len(shape) > 1 else first
    x, y = torch.randn(20, *shape), targets("categorical", 20)
    predictor = fit_delta(model, (x, y))
    if method == "loaded delta":
        predictor.save(tmp_path)
        predictor = sh.load(tmp_path, model)
    if method == "ensemble":
        predictor = sh.Ensemble.wrap([model], likelihood="categorical")
    with pytest.raises(ValueError, match=r"without a batch axis. Pass x\[None\]"):
        predictor.predict(x[0])
    torch.testing.assert_close(predictor.predict(x[0][None]).mean, model(x[:1]).softmax(1))


def test_one_feature_without_its_axis_is_named():
    with pytest.raises(ValueError, match=r"Pass x\[:, None\]"):
        fit_delta(mlp(inputs=1), (torch.randn(20), targets("categorical", 20)))


def test_a_packed_sequence_gives_what_its_rows_give_one_at_a_time():
    def make(wiring=lambda m, packed: m.gru(packed)[1][0]):
        return Wired(wiring, gru=nn.GRU(2, 3))

    def unpadded(m, x):
        return torch.cat([m.gru(row[row[:, 0] != 0])[1] for row in x])

    def collate(rows):
        x, y = zip(*rows, strict=True)
        return rnn.pack_sequence(x, enforce_sorted=False), torch.stack(y)

    rows = [(torch.randn(1 + i * 3 % 5, 2), y) for i, y in enumerate(targets("categorical", 12))]
    packed, y = collate(rows)
    padded, model, plain = rnn.pad_packed_sequence(packed, True)[0], make(), make(unpadded)
    plain.load_state_dict(model.state_dict())
    std = fit_delta(model, DataLoader(rows, 3, collate_fn=collate)).predict(packed).epistemic_std
    expected = Oracle(plain, padded, y, "categorical", 0.05).std(padded, "ggn")
    assert relative_error(std, expected) < 1e-5
    ours, theirs = (
        fit_ensemble(make, (packed, y)),
        fit_ensemble(lambda: make(unpadded), (padded, y)),
    )
    assert relative_error(flat(ours.networks[1]), flat(theirs.networks[1])) < 1e-5
    loader = DataLoader(rows, 5, shuffle=True, collate_fn=collate)
    np.testing.assert_allclose(ours.predict(loader).mean, theirs.predict(padded).mean, rtol=1e-5)
