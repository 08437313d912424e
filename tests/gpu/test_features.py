"""Every kind of data, target and method gives on a GPU what it gives on a CPU."""

import copy
from functools import partial

import pytest
import torch
from cases import ARCHITECTURES, Wired, kill, mlp, problem, targets
from lightning import LightningModule
from oracles import Oracle, relative_error
from stand_in import a_gpu
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler

import sigmahat as sh

ROWS = 40
SHORT = {"l2": 0.01, "steps": 4, "batch_size": 8, "members": 2}


class Gamma(sh.Likelihood):
    def distribution(self, outputs):
        return torch.distributions.Gamma(4.0, 4.0 / (outputs.sigmoid() + 0.5))


class Augmented(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row] + 0.01 * torch.randn(4), self.y[row]


def segmenter(classes=3):
    return nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.Conv2d(2, classes, 1))


def with_constant():
    return Wired(lambda m, x: m.body(x - m.centre), body=mlp(), centre=torch.ones(4))


def with_backbone():
    frozen = nn.Linear(4, 4).requires_grad_(False)
    frozen.load_state_dict({"weight": torch.eye(4), "bias": torch.ones(4)})
    return nn.Sequential(frozen, mlp())


def table(likelihood="categorical", form=None, **settings):
    """How to make the model, the data, their inputs and targets, and the settings."""
    width = {"categorical": 3, "bernoulli": 1, "heteroscedastic": 4}.get(likelihood, 2)
    x, y = torch.randn(ROWS, 4), settings.pop("y", targets(likelihood, ROWS))
    make = settings.pop("make", partial(mlp, width))
    return make, form(x, y) if form else (x, y), (x, y), {"likelihood": likelihood, **settings}


def pixels(likelihood, masks):
    data = torch.randn(ROWS, 1, 3, 4), masks
    make = partial(segmenter, 3 if likelihood == "categorical" else 1)
    return make, data, data, {"likelihood": likelihood}


def loader(x, y, **options):
    return DataLoader(TensorDataset(x, y), 16, **options)


def gaps(values, mark):
    return values.where(torch.rand(values.shape) > 0.2, mark)


CASES = {
    "categorical": table,
    "bernoulli": partial(table, "bernoulli"),
    "gaussian": partial(table, "gaussian"),
    "heteroscedastic": partial(table, "heteroscedastic"),
    "poisson": lambda: table("poisson", y=torch.poisson(torch.ones(ROWS, 2))),
    "own likelihood": lambda: table(Gamma(), y=torch.rand(ROWS, 2) + 0.5),
    "soft labels": lambda: table(y=torch.randn(ROWS, 3).softmax(1), class_weight=[1, 2, 3]),
    "missing targets": lambda: table("gaussian", y=gaps(torch.randn(ROWS, 2), torch.nan)),
    "missing labels": lambda: table(y=gaps(targets("categorical", ROWS), -100)),
    "weights": lambda: table(sample_weight=torch.rand(ROWS), class_weight="balanced"),
    "groups": lambda: table("gaussian", groups=torch.arange(ROWS) // 2),
    "classes per pixel": lambda: pixels("categorical", gaps(torch.randint(3, (ROWS, 3, 4)), -100)),
    "binary masks": lambda: pixels("bernoulli", torch.randint(2, (ROWS, 1, 3, 4)).float()),
    "sampler": lambda: table(
        form=partial(loader, sampler=WeightedRandomSampler(torch.rand(ROWS) + 0.1, ROWS))
    ),
    "augmented stream": lambda: table(form=lambda *rows: DataLoader(Augmented(*rows), 16)),
    "frozen layers": lambda: table(make=with_backbone),
    "plain tensor in the model": lambda: table(make=with_constant),
}


def on(device, values):
    if isinstance(values, dict):
        return {name: on(device, each) for name, each in values.items()}
    if isinstance(values, tuple):
        return tuple(on(device, each) for each in values)
    return values.to(device) if isinstance(values, torch.Tensor) else values


def assert_alike(got, expected, tolerance=2e-3):
    for field in ("mean", "epistemic_std", "aleatoric_std"):
        found, wanted = getattr(got, field), getattr(expected, field)
        assert found.is_cpu
        assert (found - wanted).norm() <= tolerance * wanted.norm(), field


def everything(device, make, data, rows, settings):
    """Data and weights are on the device too, as a user may have them."""
    torch.manual_seed(1)
    data, (x, y), settings = on(device, (data, rows, settings))
    boot = sh.Ensemble.fit(make, data, resample=True, device=device, **SHORT, **settings)
    assert next(boot.networks[0].parameters()).device == device
    delta = sh.Delta.fit(boot.networks[0], data, rank=8, l2=0.5, **settings)
    calibrated = sh.calibrate(delta, (x + 0.1, y))
    return boot.predict(x), delta.predict(x), calibrated.predict(x)


@pytest.mark.parametrize("name", CASES)
def test_a_kind_of_data_or_target(name):
    case = CASES[name]()
    with a_gpu() as gpu:
        found = everything(gpu, *case)
    for pair in zip(found, everything(torch.device("cpu"), *case), strict=True):
        assert_alike(*pair)


@pytest.mark.parametrize("estimator", ["opg", "ggn", "hessian", "sandwich", "jackknife"])
def test_an_estimator_agrees_with_the_oracle(estimator):
    layers = nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), mlp(inputs=12)
    model, x, y = nn.Sequential(*layers).double(), torch.randn(30, 2, 7, 6), problem(count=30)[2]
    expected = Oracle(model, x, y, "categorical", 5.0).std(x[:4], estimator, 20)
    settings = {"likelihood": "categorical", "l2": 5.0, "estimator": estimator, "rank": 20}
    with a_gpu() as gpu:
        p = sh.Delta.fit(model.to(gpu), (x, y), **settings).predict(x[:4])
    assert relative_error(p.epistemic_std, expected) < 1e-3


@pytest.mark.parametrize("name", ["batch norm and dropout", "attention", "lstm", "dict inputs"])
def test_an_architecture_is_fitted_saved_and_loaded(gpu, name, tmp_path):
    make, make_inputs, _ = ARCHITECTURES[name]
    model, x, y = make().eval(), make_inputs(12), targets("categorical", 12)
    fit = partial(sh.Delta.fit, model, (x, y), likelihood="categorical", l2=0.5, rank=6)
    fit(device=gpu).save(tmp_path)
    assert_alike(sh.load(tmp_path, copy.deepcopy(model).to(gpu)).predict(x), fit().predict(x))
    assert next(model.parameters()).is_cpu


@pytest.mark.parametrize(
    ("name", "estimator"),
    [("padded", "refit"), ("attention", "jackknife"), ("embedding", "ggn"), ("frozen", "refit")],
)
def test_kronecker_curvature(gpu, name, estimator, tmp_path):
    def answers(device):
        own = copy.deepcopy(model).to(device)
        sh.Delta.fit(own, (x[:30], y[:30]), curvature="kronecker", **settings).save(tmp_path)
        delta = sh.load(tmp_path, own)
        found = delta.predict(x).epistemic_std, delta.estimate(torch.mean, x[:4]).std
        return *found, delta.as_module(x[:4].to(device))(x[:4].to(device))[1].cpu()

    make, make_inputs, _ = ARCHITECTURES[name]
    model, x, y = make().eval(), make_inputs(60), targets("categorical", 60)
    settings = {"likelihood": "categorical", "l2": 0.5, "estimator": estimator}
    settings |= {"validation": (x[30:], y[30:])} if estimator == "refit" else {}
    torch.testing.assert_close(answers(gpu), answers("cpu"), rtol=1e-2, atol=1e-4)


def test_dead_units_and_many_outputs(gpu):
    model, (_, x, y) = mlp(), problem()
    kill(model[0], model[2], [1, 4])
    images, masks = torch.randn(3, 1, 10, 10), torch.randint(3, (3, 10, 10))
    for network, data in (model, (x, y)), (segmenter(), (images, masks)):
        fit = partial(sh.Delta.fit, network, data, likelihood="categorical", l2=0.5, rank=60)
        assert_alike(fit(device=gpu).predict(data[0]), fit().predict(data[0]))


def test_a_hybrid_is_fitted_extended_and_loaded(gpu, tmp_path):
    def predicted(device):
        ensemble = sh.Ensemble.fit(mlp, (x, y), likelihood="categorical", device=device, **SHORT)
        ensemble.add_members(mlp, (x, y))
        sh.Hybrid.from_ensemble(ensemble, (x, y), rank=8).save(tmp_path)
        return sh.load(tmp_path, lambda: mlp().to(device)).predict(x)

    _, x, y = problem()
    assert_alike(predicted(gpu), predicted("cpu"))


@pytest.mark.parametrize("method", ["ensemble", "delta", "last layer", "calibrated hybrid"])
def test_questions_and_modules(gpu, method):
    def answers(device):
        own = [copy.deepcopy(each).to(device) for each in networks]
        predictor = sh.Ensemble.wrap(own, likelihood="categorical")
        if method == "calibrated hybrid":
            predictor = sh.calibrate(sh.Hybrid.from_ensemble(predictor, (x, y), **fit), (x + 1, y))
        elif method != "ensemble":
            weights = "all" if method == "delta" else "last_layer"
            predictor = sh.Delta.fit(
                own[0], (x, y), likelihood="categorical", weights=weights, **fit
            )
        rows = x[:6].to(device)
        module, found = predictor.as_module(rows), predictor.estimate(lambda p: p.mean(0), rows)
        outputs = module(given := rows.clone().requires_grad_())
        slope = torch.autograd.grad(outputs[1].sum(), given)[0]
        chosen = predictor.next_rows(rows, 2)
        return [each.cpu() for each in (found.value, found.std, *outputs, slope, chosen)]

    (_, x, y), networks, fit = problem(count=30), (mlp(), mlp()), {"l2": 0.5, "rank": 6}
    torch.testing.assert_close(answers(gpu), answers("cpu"), rtol=1e-2, atol=1e-4)


def test_recurrent_networks_answer_questions_and_have_a_hessian(gpu):
    make, make_inputs, _ = ARCHITECTURES["gru"]
    x, y, settings = make_inputs(6)[:, :2], targets("categorical", 6), {"l2": 5.0, "rank": 3}
    fit = partial(sh.Delta.fit, make(), (x, y), likelihood="categorical", **settings)
    for estimator in ("refit", "hessian"):
        found, expected = (fit(estimator=estimator, device=d) for d in (gpu, "cpu"))
        stds = (each.estimate(lambda p: p.mean(0), x).std for each in (found, expected))
        torch.testing.assert_close(*stds, rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize("kind", ["Regressor", "Classifier"])
def test_estimators_of_tables(kind):
    pytest.importorskip("xlsxwriter")  # which a bare host lacks

    def predicted():
        model = getattr(sh, kind)(steps=3).fit(x.numpy(), y.numpy())
        return getattr(model, "predict_proba", model.predict)(x.numpy())

    _, x, y = problem(count=80)
    with a_gpu():
        found = predicted()
    assert found == pytest.approx(predicted(), abs=1e-3)


class Lit(LightningModule):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return self.body(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def loop_on(device):
    def loop(model, dataset):
        x, y = on(device, dataset[:])
        nn.functional.cross_entropy(model(x), y).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    return loop


def test_own_training_leaves_torch_as_it_was(gpu):
    def flags():
        strict = torch.are_deterministic_algorithms_enabled()
        return torch.cuda.current_device(), torch.backends.cudnn.benchmark, strict

    (_, x, y), before = problem(), flags()
    fit = partial(sh.Ensemble.fit, data=(x, y), likelihood="categorical", members=2)
    lit = partial(fit, Lit, steps=2, trainer={"deterministic": "warn", "benchmark": True})
    assert_alike(lit(device=gpu).predict(x), lit(device="cpu").predict(x))
    looped = (fit(mlp, train=loop_on(device), device=device) for device in (gpu, "cpu"))
    assert_alike(*(each.predict(x) for each in looped))
    assert flags() == before


def test_a_model_on_apples_gpu(stand_in):
    def predictions(device):
        own, data = [copy.deepcopy(each).to(device) for each in networks], on(device, (x, y))
        own[0].centre = own[0].centre.to(device)
        fit = partial(sh.Ensemble.fit, mlp, data, device=device, **kind)
        predictors = (
            sh.Delta.fit(own[0], data, l2=0.5, rank=8, **kind),
            sh.Ensemble.wrap(own[1:], **kind),
            fit(**SHORT),
            fit(members=2, train=loop_on(device)),
        )
        assert next(own[0].parameters()).device.type == device
        return [each.predict(data[0]) for each in predictors]

    (_, x, y), kind = problem(), {"likelihood": "categorical"}
    networks = with_constant(), mlp(), mlp()
    for pair in zip(predictions("mps"), predictions("cpu"), strict=True):
        assert_alike(*pair, tolerance=0)
