"""A user's LightningModule or loop trains as written, on our rows and from our seed."""

import math
import random
from functools import partial

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.nn import functional
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset, TensorDataset

import sigmahat as sh
from sigmahat.ensemble import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")

X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0.5).long()
fit = partial(sh.Ensemble.fit, likelihood="categorical", members=2)


class Classifier(lightning.LightningModule):
    def __init__(self, rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 2))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = functional.cross_entropy(self(x), y, weight=torch.tensor([1.0, 4.0]))
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Recording(Classifier):
    def on_fit_start(self):
        self.batches = []

    def on_train_batch_start(self, batch, batch_idx):
        self.batches.append(batch[0])


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(3, 1)

    def forward(self, x):
        return self.line(x).squeeze(-1)

    def training_step(self, batch):
        return functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)


class Jittered(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] + 0.01 * torch.randn(3), Y[row]


def my_loop(model, dataset, loss=functional.cross_entropy):
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for _ in range(3):
        for *inputs, y in DataLoader(dataset, 16, shuffle=True):
            optimizer.zero_grad()
            loss(model(*inputs), y).backward()
            optimizer.step()


def linear():
    return nn.Linear(3, 2)


WAYS = {"lightning": (Classifier, {"epochs": 2}), "loop": (linear, {"train": my_loop})}
each_way = pytest.mark.parametrize(("make", "settings"), WAYS.values(), ids=WAYS)


def assert_same(first, second):
    states = (nn.ModuleList(each).state_dict() for each in (first, second))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def rows_of(inputs):
    return torch.cdist(inputs, X).argmin(1)


@pytest.mark.parametrize("form", ["arrays", "augmented loader"])
def test_a_member_is_what_the_users_own_trainer_gives(form):
    options = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2}
    if form == "arrays":
        loader = DataLoader(TensorDataset(X, Y), 12, shuffle=True)
        ensemble = fit(
            Classifier, (X.double().numpy(), Y), epochs=3, batch_size=12, trainer=options
        )
    else:
        loader = DataLoader(Jittered(), 12, shuffle=True, drop_last=True)
        ensemble = fit(Classifier, loader, epochs=3, trainer=options)
    for member, network in zip(ensemble.members, ensemble.networks, strict=True):
        torch.manual_seed(member.seed_for("weights"))
        model = Classifier()
        torch.manual_seed(member.training_seed)
        quiet = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
        lightning.Trainer(max_epochs=3, **options, **quiet).fit(model, loader)
        assert_same([network.cpu()], [model])
        assert not network.training


def test_a_replicate_sees_its_resample_through_the_users_loader(tmp_path, monkeypatch):
    def collate(rows):
        x, y = torch_data.default_collate(rows)
        return x + 100, y

    monkeypatch.chdir(tmp_path)
    loader, before = DataLoader(Jittered(), 16, collate_fn=collate), torch.get_rng_state()
    ensemble = fit(lambda: Recording(1e-6), loader, resample=True, epochs=2)
    for member, network in zip(ensemble.members, ensemble.networks, strict=True):
        assert list(map(len, network.batches)) == [16, 16, 8] * 2
        first, second = (torch.cat(network.batches).cpu() - 100).chunk(2)
        assert rows_of(first).equal(member.rows(40))
        assert rows_of(second).equal(member.rows(40))
        assert (first != second).any(1).all()  # the augmentation is drawn afresh
    assert torch.get_rng_state().equal(before)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["weighted", "subset"])
def test_a_sampler_chooses_within_the_resample(kind):
    wanted = Y.nonzero().flatten()
    sampler = {
        "weighted": torch_data.WeightedRandomSampler(Y.double(), 40),
        "subset": torch_data.SubsetRandomSampler(wanted),
    }[kind]
    loader = DataLoader(TensorDataset(X, Y), 40, sampler=sampler)
    ensemble = fit(Recording, loader, members=1, resample=True, epochs=5)
    member, seen = ensemble.members[0], rows_of(torch.cat(ensemble.networks[0].batches).cpu())
    drawn = wanted[member.rows(len(wanted))]
    assert set(seen.tolist()) == set(drawn.tolist())


@pytest.mark.parametrize("slot", ["sampler", "batch_sampler"])
def test_a_sampler_of_the_users_own_repeats_rows_as_the_resample_does(slot):
    order = torch.arange(40).flip(0)
    given = {"sampler": order.tolist(), "batch_sampler": order.view(2, 20).tolist()}[slot]
    loader = DataLoader(TensorDataset(X, Y), **{slot: given})
    ensemble = fit(Recording, loader, members=1, resample=True, epochs=1)
    seen = rows_of(torch.cat(ensemble.networks[0].batches).cpu())
    assert seen.equal(ensemble.members[0].rows(40).sort(descending=True).values)


def test_weights_and_groups_reach_the_users_training():
    groups, given = torch.arange(40) // 4, []
    settings = {"members": 1, "resample": True, "groups": groups, "class_weight": {0: 0}}
    ensemble = fit(Recording, (X, Y), epochs=5, **settings)
    drawn = ensemble.members[0].rows(40, groups)
    seen = rows_of(torch.cat(ensemble.networks[0].batches).cpu())
    assert set(seen.tolist()) == set(drawn[Y[drawn] == 1].tolist())

    def weighted_loop(model, dataset, sample_weight):
        given.append(sample_weight)
        my_loop(model, dataset)

    fit(linear, (X, Y), train=weighted_loop, **settings)
    assert given[0].equal(Y[drawn].float())
    with pytest.raises(TypeError, match="dataset, sample_weight"):
        fit(linear, (X, Y), train=my_loop, **settings)
    sampler = torch_data.WeightedRandomSampler(1.0 + Y, 40)
    fit(linear, DataLoader(LOADER.dataset, sampler=sampler), members=1, train=weighted_loop)
    torch.testing.assert_close(given[1] / given[1].min(), 1.0 + Y)


def test_a_datamodule_is_split_once_and_each_member_stops_by_its_own_callback():
    class Data(lightning.LightningDataModule):
        def setup(self, stage):
            self.train, self.val = torch_data.random_split(TensorDataset(X, Y), [30, 10])

        def train_dataloader(self):
            return DataLoader(self.train, 10, shuffle=True)

        def val_dataloader(self):
            return DataLoader(self.val, 10)

    class Validating(Recording):
        def validation_step(self, batch):
            assert not set(rows_of(batch[0].cpu()).tolist()) & set(data.train.indices)
            self.log("val_loss", float(abs(self.current_epoch - 1)))

    data, stop = Data(), EarlyStopping("val_loss", patience=1)
    ensemble = fit(Validating, data, epochs=9, trainer={"callbacks": [stop]})
    for network in ensemble.networks:
        assert len(network.batches) == 9
        assert set(rows_of(torch.cat(network.batches).cpu()).tolist()) == set(data.train.indices)


def test_the_older_package_and_a_sparse_optimiser():
    old = pytest.importorskip("pytorch_lightning")

    class Words(old.LightningModule):
        def __init__(self):
            super().__init__()
            self.bag = nn.EmbeddingBag(9, 2, sparse=True)

        def forward(self, tokens):
            return self.bag(tokens)

        def training_step(self, batch):
            return {"loss": functional.cross_entropy(self(batch[0]), batch[1])}

        def configure_optimizers(self):
            return torch.optim.SparseAdam(list(self.parameters()), 0.1)

    tokens = torch.randint(9, (40, 4))
    ensemble = fit(Words, (tokens, Y), steps=4)
    assert ensemble.history[4][0] < ensemble.history[1][0]
    assert ensemble.predict(tokens).epistemic_std.min() > 0


def test_packs_whose_members_stopped_at_other_steps_can_be_joined():
    parts = [fit(Classifier, (X, Y), members=range(n, n + 1), epochs=n) for n in (1, 2)]
    history = sh.Ensemble.joined(parts).history
    assert [list(map(math.isnan, costs)) for costs in history.values()] == [[0, 0], [1, 0]]


def test_progress_is_each_epochs_mean_loss():
    class Counting(Classifier):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss - loss.detach() + 10 * self.current_epoch + batch_idx

    heard = []
    settings = {"epochs": 2, "batch_size": 10, "trainer": {"accumulate_grad_batches": 2}}
    ensemble = fit(Counting, (X, Y), on_progress=lambda *said: heard.append(said), **settings)
    assert ensemble.history == {2: [1.5, 1.5], 4: [11.5, 11.5]}
    assert [step for step, _ in heard] == [2, 4, 2, 4]
    assert math.isnan(heard[0][1][1])


def test_a_loop_gets_the_resample_in_the_form_of_the_data_and_may_return_another_model():
    seen = []

    def loop(model, dataset):
        seen.append(dataset)
        best = nn.Bilinear(3, 3, 2)
        my_loop(best, dataset)
        return best

    ensemble = fit(lambda: nn.Bilinear(3, 3, 2), (X, -X, Y), resample=True, train=loop)
    for member, dataset in zip(ensemble.members, seen, strict=True):
        assert dataset.tensors[1].equal(-X[member.rows(40)])


@each_way
def test_saving_and_adding_members(make, settings, tmp_path):
    own = partial(fit, make, (X, Y), resample=True, **settings)
    three, two = own(members=3), own()
    two.save(tmp_path)
    loaded = sh.load(tmp_path, make)
    assert loaded.predict(X).epistemic_std.equal(two.predict(X).epistemic_std)
    with pytest.raises(ValueError, match="those same keywords"):
        loaded.add_members(make, (X, Y))
    for grown in (two.add_members(make, (X, Y)), loaded.add_members(make, (X, Y), **settings)):
        assert_same(grown.networks, three.networks)
        assert grown.history == three.history


@pytest.mark.parametrize("resample", [False, True])
@pytest.mark.parametrize(
    "settings", [{"epochs": 8}, {"train": partial(my_loop, loss=functional.mse_loss)}]
)
def test_the_gaussian_noise_comes_from_the_users_training(settings, resample):
    data = X, X[:, 0] + 0.3 * torch.randn(40)
    ensemble = fit(Regressor, data, likelihood="gaussian", resample=resample, **settings)
    assert 0.2 < ensemble.predict(X).aleatoric_std.mean() < 0.45


def test_a_variance_head_that_the_loop_reads_otherwise_is_refused():
    def nll(outputs, y):
        return functional.gaussian_nll_loss(outputs[:, 0], y, outputs[:, 1].exp())

    def make():
        model = linear()
        model.bias.data[1] = 4.5  # near the right log variance, and far from the right softplus
        return model

    own = partial(fit, make, (X, 10 * torch.randn(40)), likelihood="heteroscedastic")
    with pytest.raises(ValueError, match="variance='log_variance'"):
        own(train=partial(my_loop, loss=nll))
    own(train=partial(my_loop, loss=nll), variance="log_variance")


@each_way
def test_a_hybrid(make, settings, tmp_path):
    loader = DataLoader(TensorDataset(X, Y), 16, shuffle=True, drop_last=True)
    hybrid = sh.Hybrid.fit(make, loader, likelihood="categorical", members=2, **settings)
    assert_same(hybrid.ensemble.networks, fit(make, loader, **settings).networks)
    hybrid.save(tmp_path)
    assert sh.load(tmp_path, make).predict(X).score.allclose(hybrid.predict(X).score)
    augmented = sh.Hybrid.fit(make, Jittered(), likelihood="categorical", members=2, **settings)
    assert_same(augmented.ensemble.networks, fit(make, Jittered(), **settings).networks)


def test_a_killed_loop_goes_on_after_its_last_whole_member(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN", 0)
    calls = []

    def loop(model, dataset):
        calls.append(model)
        if len(calls) == 2:
            raise OSError("killed")
        my_loop(model, dataset)

    again = partial(fit, linear, Jittered(), train=loop, checkpoint=tmp_path / "part")
    with pytest.raises(OSError, match="killed"):
        again()
    assert_same(again().networks, fit(linear, Jittered(), train=my_loop).networks)
    assert len(calls) == 3
    assert not list(tmp_path.iterdir())


class Intricate(Classifier):
    """With state in a scheduler, a callback, its flags and each random generator."""

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1 + random.random() + np.random.rand())  # noqa: NPY002

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[0].requires_grad_(False)

    def val_dataloader(self):
        return DataLoader(Jittered(), 20)

    def validation_step(self, batch):
        self.log("val_loss", float(self.current_epoch))

    def configure_callbacks(self):
        return EarlyStopping("val_loss", patience=4)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
        schedule = {"scheduler": plateau, "monitor": "val_loss"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


@pytest.mark.parametrize(
    ("make", "length", "last"),
    [(Intricate, {"epochs": 9}, 3), (Intricate, {"epochs": 9}, 9), (Classifier, {"steps": 14}, 8)],
)
def test_a_killed_module_goes_on_from_its_last_whole_epoch(
    make, length, last, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN", 0)
    steps = []

    def listen(step, costs):
        steps.append(step)
        if len(steps) == last:
            raise KeyboardInterrupt

    whole = partial(fit, make, DataLoader(Jittered(), 16, shuffle=True), resample=True, **length)
    with pytest.raises(KeyboardInterrupt):
        whole(on_progress=listen, checkpoint=tmp_path / "part")
    resumed, unbroken = whole(on_progress=listen, checkpoint=tmp_path / "part"), whole()
    assert_same(resumed.networks, unbroken.networks)
    assert resumed.history == unbroken.history
    assert len(steps) == 2 * 5 + 1  # only the epoch that was cut short is repeated


def test_the_checkpoint_of_another_module_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN", 0)
    again = partial(fit, data=(X, Y), members=1, epochs=1, checkpoint=tmp_path / "part")
    again(Classifier, keep_checkpoint=True)
    with pytest.warns(UserWarning, match="is not used"):
        again(lambda: Classifier(rate=0.2))


LOADER = DataLoader(TensorDataset(X, Y), 8)
MISTAKES = {
    "l2, learning_rate would be ignored": (Classifier, {"l2": 0.1, "learning_rate": 0.1}),
    "for how long": (Classifier, {}),
    "not both": (Classifier, {"epochs": 1, "trainer": {"max_epochs": 2}}),
    "Did you mean 'max_epochs'": (Classifier, {"trainer": {"max_epoch": 2}}),
    "one process": (Classifier, {"epochs": 1, "trainer": {"accelerator": "cpu", "devices": 2}}),
    "Your DataLoader decides": (Classifier, {"epochs": 1, "batch_size": 4, "data": LOADER}),
    "items are whole batches": (
        Classifier,
        {"epochs": 1, "data": DataLoader([(X, Y)], None)},
    ),
    "trainer= is for a LightningModule": (linear, {"trainer": {"max_epochs": 1}}),
    "epochs would be ignored": (linear, {"train": my_loop, "epochs": 3}),
    "on_progress can't": (linear, {"train": my_loop, "on_progress": print}),
    r"function of \(model, dataset\)": (linear, {"train": lambda model: None}),
    "same weights after training": (linear, {"train": lambda model, dataset: None}),
    "Member 0 .* diverged": (lambda: Classifier(math.inf), {"epochs": 1}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    make, settings = MISTAKES[message]
    with pytest.raises((ValueError, TypeError, FloatingPointError), match=message):
        fit(make, **{"data": (X, Y)} | settings)


@pytest.mark.parametrize("way", ["packed", "alone", "all in eval mode", "loop", "lightning"])
def test_a_frozen_backbone_in_eval_mode_stays_as_given(way):
    backbone = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).requires_grad_(False).eval()

    def make():
        net = nn.Sequential(backbone, nn.BatchNorm1d(4), nn.Linear(4, 2))
        if way == "lightning":
            module = Classifier()
            module.net = net
            return module
        return net.eval() if way == "all in eval mode" else net

    settings = {"loop": {"train": my_loop}, "alone": {"steps": 3, "drop_dead_units": True}}
    for network in fit(make, (X, Y), **settings.get(way, {"steps": 3})).networks:
        frozen, head, _ = getattr(network, "net", network).cpu()
        assert_same([frozen], [backbone])
        assert head.running_mean.any()


def test_dropout_in_eval_mode_stays_off_in_a_perceptron():
    def make(middle):
        return nn.Sequential(nn.Linear(3, 4), middle, nn.Linear(4, 2))

    middles = nn.Dropout(0.5).eval(), nn.Identity()
    first, second = (fit(partial(make, each), (X, Y), steps=5).predict(X) for each in middles)
    torch.testing.assert_close(first.mean, second.mean)
