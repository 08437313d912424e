"""Stacked prediction against a plain loop over the members."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import ARCHITECTURES, Wired, mlp
from torch import nn

import sigmahat as sh
from sigmahat.core.network import call
from sigmahat.ensemble.outputs import output_blocks
from sigmahat.ensemble.plain_layers import plain_outputs


def wrapped(make, count=4):
    return sh.Ensemble.wrap([make().double() for _ in range(count)], likelihood="categorical")


@torch.no_grad()
def assert_like_a_loop(ensemble, x):
    p = torch.stack([call(network, x).softmax(1) for network in ensemble.networks])
    information = torch.special.entr(p.mean(0)).sum(1) - torch.special.entr(p).sum(2).mean(0)
    expected = p.mean(0), p.std(0, correction=0), (p * (1 - p)).mean(0).sqrt(), information
    got = ensemble.predict(x)
    torch.testing.assert_close(
        (got.mean, got.epistemic_std, got.aleatoric_std, got.information), expected
    )


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_any_architecture(name):
    make, make_inputs, _ = ARCHITECTURES[name]
    torch.set_default_dtype(torch.float64)
    try:
        ensemble = wrapped(make)
        for rows in (1, 40):
            assert_like_a_loop(ensemble, make_inputs(rows))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("rows", "sizes"), [(1, [7]), (1300, [3, 3, 1]), (5000, [1] * 7)])
def test_fewer_inputs_make_larger_stacks(rows, sizes):
    ensemble, x = wrapped(mlp, 7), torch.randn(rows, 4).double()
    assert [*map(len, output_blocks(ensemble.members, ensemble.networks, x))] == sizes
    assert_like_a_loop(ensemble, x)


def test_members_that_differ_in_more_than_their_weights():
    scales = iter([1, 1, 1, 5])
    ensemble = wrapped(
        lambda: Wired(lambda m, x: m.body(x) * m.scale, body=mlp(), scale=next(scales))
    )
    assert_like_a_loop(ensemble[:3], x := torch.randn(5, 4).double())
    assert_like_a_loop(ensemble, x)


def test_changes_between_calls_are_seen():
    ensemble, x = wrapped(mlp), torch.randn(5, 4).double()
    with torch.inference_mode():
        assert len(next(output_blocks(ensemble.members, ensemble.networks, x.clone()))) == 4
    nn.init.normal_(ensemble.networks[2][0].weight)
    assert_like_a_loop(ensemble, x)
    ensemble.networks[1] = mlp(hidden=9).double()
    assert_like_a_loop(ensemble, x)
    assert_like_a_loop(copy.deepcopy(ensemble), x)


@pytest.mark.parametrize("change", ["none", "hook", "training", "float32"])
def test_plain_layers_skip_the_modules_only_where_that_changes_nothing(change):
    def make():
        layers = nn.ReLU(inplace=True), nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.MaxPool2d(2)
        return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), mlp(inputs=2))

    ensemble, x = wrapped(make), torch.randn(3, 1, 3, 3).double()
    if change == "hook":
        ensemble.networks[1][1].register_forward_hook(lambda _, __, outputs: 2 * outputs)
    ensemble.networks[1].train(change == "training")
    given = x.float() if change == "float32" else x.clone()
    assert (plain_outputs(ensemble.networks, given) is None) == (change != "none")
    assert given.equal(x.to(given))
    ensemble.networks[1].eval()
    assert_like_a_loop(ensemble, x)


def test_threads_may_share_an_ensemble():
    ensemble, x = wrapped(mlp, 6), torch.randn(1000, 4).double()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: assert_like_a_loop(ensemble, x), range(40)))


def test_the_member_that_gives_nan_is_named():
    ensemble = wrapped(mlp)
    ensemble.predict(torch.randn(5, 4))
    nn.init.constant_(ensemble.networks[2][0].weight, torch.nan)
    with pytest.raises(FloatingPointError, match="Member 2 gives NaN"):
        ensemble.predict(torch.randn(5, 4))


def clamped(m, x):
    return m.body(x).clamp(max=m.most)


def test_settings_that_the_first_inputs_did_not_show():
    ensemble = wrapped(lambda: Wired(clamped, body=nn.Linear(4, 3), most=50.0))
    x = torch.randn(5, 4).double()
    assert_like_a_loop(ensemble, x)
    ensemble.networks[3].most = 49.0
    assert_like_a_loop(ensemble, 500 * x)
    for network in ensemble.networks:
        network.most = 0.0
    assert_like_a_loop(ensemble, x)
    assert len(next(output_blocks(ensemble.members, ensemble.networks, x))) == 4
    ensemble.networks[1].body.register_forward_hook(lambda _, __, outputs: 2 * outputs)
    assert_like_a_loop(ensemble, x)


def test_a_module_that_splits_its_batch():
    def in_parts(m, x):
        return torch.cat([m.body(part) for part in x.split(64)])

    def make():
        return Wired(in_parts, body=mlp()).double()

    x, y = torch.randn(32, 4).double(), torch.randint(3, (32,))
    settings = {"likelihood": "categorical", "steps": 5, "batch_size": 32, "device": "cpu"}
    pack, solo = (sh.Ensemble.fit(make, (x, y), members=m, **settings) for m in (4, range(3, 4)))
    torch.testing.assert_close(pack.networks[3].state_dict(), solo.networks[0].state_dict())
    assert_like_a_loop(pack, x)


def test_a_module_that_expands_inside_gets_small_batches():
    def pairwise(m, x):
        return m.head((x[:, None] * x[..., None]).tanh().mean(1))

    ensemble = wrapped(lambda: Wired(pairwise, head=nn.Linear(60, 3)))
    x = torch.randn(100, 60).double()
    assert [*map(len, output_blocks(ensemble.members, ensemble.networks, x))] == [2, 2]
