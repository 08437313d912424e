"""torch promises none of this. If a test here fails after an upgrade of torch, mend that part of
`core/torch_internals.py`."""

import ast
import copy
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import sigmahat
from sigmahat.core import torch_internals as internals

PACKAGE = Path(sigmahat.__file__).parent


def test_no_other_file_uses_torchs_private_names():
    owners = torch.Tensor, nn.Module(), DataLoader([0])
    private = {n for each in owners for n in dir(each) if re.match("_[a-z]", n)} | {"_orig_mod"}
    found = []
    for file in set(PACKAGE.rglob("*.py")) - {Path(internals.__file__)}:
        text = file.read_text("utf-8")
        found += [
            (file, use) for use in re.findall(r"\btorch(?:\.\w+)*(?:\.| import )_[^_]\w*", text)
        ]
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("self", "cls"):
                continue
            names = (getattr(node, field, None) for field in ("attr", "value", "arg"))
            found += [(file, name) for name in names if isinstance(name, str) and name in private]
    assert not found, "Move these to core/torch_internals.py"


def test_a_module_keeps_its_parts_in_dicts():
    norm = nn.BatchNorm1d(2)
    assert internals.children_of(nn.Sequential(norm, norm)) == {"0": norm, "1": norm}
    assert internals.CHILDREN in vars(norm)
    assert internals.own_weights(norm)["weight"] is norm.weight
    assert internals.own_buffers(norm)["running_mean"] is norm.running_mean
    assert isinstance(norm, internals.BatchOrInstanceNorm)
    assert isinstance(nn.InstanceNorm2d(2), internals.BatchOrInstanceNorm)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_seen(kind):
    layer = nn.ReLU()
    getattr(layer, f"register_{kind}_hook")(print)
    assert any(internals.forward_hooks_of(layer)) == ("forward" in kind)
    assert any(internals.later_hooks_of(layer)) == (kind != "forward_pre")
    assert bool(internals.pre_hooks_of(layer)) == (kind == "forward_pre")
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert internals.has_global_hooks()
    assert not internals.has_global_hooks()


def test_a_compiled_module_holds_the_original():
    internals.load_compiler()
    assert "torch._dynamo" in sys.modules
    layer = nn.Linear(1, 1)
    assert internals.uncompiled(torch.compile(layer, backend="eager")) is layer


def test_views_and_writes_show():
    whole = torch.zeros(3)
    before = internals.writes_to(whole)
    (part := whole[:2]).add_(1)
    assert (internals.is_view(part), internals.is_view(whole)) == (True, False)
    assert internals.writes_to(whole) > before


def test_a_subclass_can_do_without_values_and_be_ignored():
    class Empty(torch.Tensor):
        __torch_function__ = classmethod(lambda *_: "function")
        __torch_dispatch__ = classmethod(lambda *_: torch.ones(1))

    empty = internals.without_values(Empty, (2, 3), dtype=torch.float64)
    assert empty.neg() == "function"
    with internals.ignoring_subclasses():
        assert (empty.shape, empty.dtype, empty.neg().tolist()) == ((2, 3), torch.float64, [1])


def test_a_dispatch_mode_sees_the_backward_pass():
    class Names(internals.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, result = [], torch.ones((), requires_grad=True).tanh()
    with Names():
        result.backward()
    assert torch.ops.aten.tanh_backward.default in seen


def test_trees_are_taken_apart_and_put_together():
    tree = {"a": (1, [2.0]), "b": 3}
    leaves, layout = internals.tree_flatten(tree)
    assert isinstance(layout, internals.TreeSpec)
    assert leaves == internals.tree_leaves(tree) == [1, 2.0, 3]
    assert internals.tree_unflatten(leaves, layout) == tree
    assert internals.tree_map_only(int, str, tree) == {"a": ("1", [2.0]), "b": "3"}


@pytest.mark.parametrize(
    ("kernel", "optimiser"),
    [(internals.fused_adam, torch.optim.Adam), (internals.fused_adamw, torch.optim.AdamW)],
)
def test_a_fused_kernel_takes_its_optimisers_step(kernel, optimiser):
    expected, found, settings = torch.ones(3), torch.ones(3), {"lr": 0.1, "weight_decay": 0.5}
    expected.grad = torch.randn(3)
    optimiser([expected], **settings).step()
    lists = [found], [expected.grad], [torch.zeros(3)], [torch.zeros(3)], [], [torch.ones(())]
    kernel(*lists, beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, maximize=False, **settings)
    torch.testing.assert_close(found, expected)


def test_lists_are_averaged_in_place():
    internals.lerp_each(averages := [torch.zeros(1)], [torch.ones(1)], 0.25)
    assert averages[0] == 0.25


def test_a_loaders_copy_can_forget_its_workers():
    loader = copy.copy(DataLoader([0], num_workers=1, persistent_workers=True))
    assert internals.NO_WORKERS_YET.items() <= vars(loader).items()
