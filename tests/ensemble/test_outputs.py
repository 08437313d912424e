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
