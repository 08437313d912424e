"""A fit that is interrupted goes on from its checkpoint to the result of an unbroken one."""

import pytest
import torch
from cases import ARCHITECTURES, kill, mlp, problem, targets
from torch import nn

import sigmahat as sh
from sigmahat.ensemble import checkpoint


def with_dead_units():
    model = mlp()
    kill(model[0], model[2], [1, 4], size=0)
    return model


CASES = {
    "perceptron": (mlp, problem, {"likelihood": "categorical", "resample": True}),
    "stacked": (lambda: mlp().append(nn.ELU()), problem, {"likelihood": "categorical"}),
    "running noise": (lambda: mlp(2), lambda: problem("gaussian"), {"likelihood": "gaussian"}),
    "dead units": (
        with_dead_units,
        problem,
        {"likelihood": "categorical", "drop_dead_units": True},
    ),
    "dropout and batch norm": (
        ARCHITECTURES["batch norm and dropout"][0],
        lambda: (None, torch.randn(30, 2, 6, 5), targets("categorical", 30)),
        {"likelihood": "categorical"},
    ),
    "frozen": (ARCHITECTURES["frozen"][0], problem, {"likelihood": "categorical", "clip": 1.0}),
}


@pytest.fixture
def interrupted(monkeypatch, tmp_path):
    """Stop a fit at step 200; return a function that calls it again and lists the steps taken."""
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN", 0)

    def start(make_model, data, **settings):
        def stop(step, costs):
            if step == 200:
                raise OSError("killed")

        settings |= {"members": 2, "steps": 310, "batch_size": 7, "checkpoint": tmp_path / "part"}
        with pytest.raises(OSError, match="killed"):
            sh.Ensemble.fit(make_model, data, on_progress=stop, **settings)

        def again(data=data, **changes):
            steps = []
            listener = {"on_progress": lambda step, _: steps.append(step)}
            return sh.Ensemble.fit(make_model, data, **settings | changes | listener), steps

        return again

    return start


@pytest.mark.parametrize("name", CASES)
def test_a_resumed_fit_equals_an_unbroken_one(interrupted, name, tmp_path):
    make_model, make_problem, settings = CASES[name]
    again = interrupted(make_model, make_problem()[1:], **settings)
    (resumed, steps), (unbroken, all_steps) = again(), again()
    assert (steps, all_steps) == ([300, 310], [100, 200, 300, 310])
    assert resumed.history == unbroken.history
    states = [nn.ModuleList(each.networks).state_dict() for each in (resumed, unbroken)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("change", ["l2", "seed", "data"])
def test_another_fits_checkpoint_is_not_used(interrupted, change):
    _, x, y = problem()
    again = interrupted(mlp, (x, y), likelihood="categorical")
    value = {"l2": 0.5, "seed": 1, "data": (x, y.flip(0))}[change]
    with pytest.warns(UserWarning, match="is not used"):
        assert again(**{change: value})[1][0] == 100


@pytest.mark.parametrize("part", [0, 1], ids=["inputs", "labels"])
def test_two_values_swapped_among_many_rows_are_other_data(interrupted, monkeypatch, part):
    monkeypatch.setattr(checkpoint, "_BYTES_AT_ONCE", 1000)
    data = [torch.randint(9, (5000, 4)).float(), torch.arange(5000) % 3]
    again = interrupted(mlp, tuple(data), likelihood="categorical")
    data[part] = data[part][[*range(4998), 4999, 4998]]
    with pytest.warns(UserWarning, match="is not used"):
        assert again(tuple(data))[1][0] == 100


@pytest.mark.parametrize(("files", "first_step"), [("part", 200), ("part*", 100)])
def test_a_truncated_checkpoint_gives_way_to_the_one_before(
    interrupted, tmp_path, files, first_step
):
    again = interrupted(mlp, problem()[1:], likelihood="categorical")
    for path in tmp_path.glob(files):
        path.write_bytes(path.read_bytes()[:-100])
    with pytest.warns(UserWarning, match="damaged"):
        assert again()[1][0] == first_step
