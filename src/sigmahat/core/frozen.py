"""Run a network's frozen layers once, and then only the rest, on the features that they gave.

The network needs no particular form. Its frozen parts are replaced by stand-ins that return what
they were given, and a trial shows which of their results, and of the inputs, the rest reads. Every
batch's features are then checked against the outputs of the whole network.
"""

import copy
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sigmahat.core.calls import is_scripted, shaped_call
from sigmahat.core.closeness import are_close
from sigmahat.core.frozen_parts import steady_parts, watching
from sigmahat.core.inputs import Inputs, map_inputs, row_count, tensors_in
from sigmahat.core.modes import evaluating, exact_arithmetic
from sigmahat.core.network import EVALUATION_BATCH, call, duplicate, placed, tensors_of
from sigmahat.core.progress import progress_bar
from sigmahat.core.random_state import all_seeded
from sigmahat.core.torch_internals import (
    CHILDREN,
    TreeSpec,
    children_of,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
)

FEATURE_BYTES = 2**30
"""The most that an ensemble keeps."""
_BATCH_BYTES = 2**24

Features = tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class Cut:
    """Where a network's frozen layers end."""

    parts: Sequence[str]
    layout: TreeSpec
    """Of the inputs, followed by each part's result."""
    blanks: Sequence[Any]
    """For each leaf of those: one row that serves for all if the rest never reads it."""
    read: Sequence[int]

    def __deepcopy__(self, _: Any) -> "Cut":
        return self

    @classmethod
    def find(cls, module: nn.Module, probe: Inputs) -> "Cut | None":
        """For the mode that the module is in."""
        if all(weight.requires_grad for weight in module.parameters()) or is_scripted(module):
            return None
        probe = placed(probe, module)
        with suppress(Exception):  # the user's forward met other weights, and can fail in any way
            if steady := steady_parts(module, probe):
                leaves, layout = tree_flatten([probe, *steady.values()])
                tensors = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
                whole = cls(list(steady), layout, list(map(_blank, leaves)), tensors)
                return whole._narrowed(duplicate(module), probe, leaves)
        return None

    def _narrowed(self, twin: nn.Module, probe: Inputs, leaves: Sequence[Any]) -> "Cut | None":
        expected, cut = _steadily(twin, probe), self

        def serves(trial: Cut) -> bool:
            with suppress(Exception):
                features = tuple(leaves[n] for n in trial.read)
                return are_close(_steadily(Rest(twin, trial), features), expected)
            return False

        for number in self.read:
            trial = replace(cut, read=[n for n in cut.read if n != number])
            cut = trial if serves(trial) else cut
        return cut if serves(cut) else None

    @property
    def batch_size(self) -> int:
        """For `features`, which holds a copy of every part's result."""
        row = sum(blank.nbytes for blank in self.blanks if isinstance(blank, Tensor))
        return max(1, min(EVALUATION_BATCH, _BATCH_BYTES // row))

    def is_shared_by(self, modules: Sequence[nn.Module]) -> bool:
        def frozen(module: nn.Module) -> list[Tensor]:
            parts = map(module.get_submodule, self.parts)
            return [tensor for part in parts for tensor in tensors_of(part).values()]

        with suppress(AttributeError, ValueError):  # another architecture
            first = frozen(modules[0])
            pairs = (pair for m in modules[1:] for pair in zip(first, frozen(m), strict=True))
            return all(one.equal(other) for one, other in pairs)
        return False

    @torch.no_grad()
    def features(
        self, module: nn.Module, batches: Iterable[Inputs], count: int, room: int
    ) -> Features | None:
        """Of `count` examples. None if they need over `room` bytes, or differ in shape, or the
        rest turns out to need more than the trial showed."""
        rows = [self.blanks[n] for n in self.read]
        if count * sum(row.nbytes for row in rows) > room:
            return None
        whole, done = tuple(row.new_empty(count, *row.shape[1:]) for row in rows), 0
        rest = Rest(module, self)
        bar = progress_bar("Frozen layers", count, "examples")
        with bar, evaluating(module), evaluating(rest), exact_arithmetic():
            for batch in batches:
                batch = placed(batch, module)
                with watching(module, self.parts) as results:
                    expected = call(module, map_inputs(torch.clone, batch))
                leaves = tree_leaves([batch, *(results[name] for name in self.parts)])
                span = slice(done, done := done + row_count(batch))
                try:
                    features = tuple(leaves[n] for n in self.read)
                    for total, part in zip(whole, features, strict=True):
                        total[span] = part.view_as(total[span])
                    if not are_close(call(rest, features), expected):
                        return None
                except Exception:  # a batch that took another branch, or had another shape
                    return None
                bar.update(len(expected))
        return whole


class Rest(nn.Module):
    """What follows a cut, as a function of the features. It has the network's own weights."""

    def __init__(self, module: nn.Module, cut: Cut) -> None:
        super().__init__()
        self.cut, self.results = cut, dict[str, Any]()
        self.module, self.training = _copy_of_the_top(module), module.training
        for name in cut.parts:
            owner, (*path, last) = self.module, name.split(".")
            for step in path:
                children_of(owner)[step] = _copy_of_the_top(owner.get_submodule(step))
                owner = owner.get_submodule(step)
            children_of(owner)[last] = _StandIn(name, owner.get_submodule(last), self.results)

    def forward(self, *features: Tensor) -> Tensor:
        count, cut = len(features[0]), self.cut
        leaves = [b.expand(count, *b.shape[1:]) if isinstance(b, Tensor) else b for b in cut.blanks]
        for number, feature in zip(cut.read, features, strict=True):
            leaves[number] = feature.clone()  # the model may change it in place
        inputs, *results = tree_unflatten(leaves, cut.layout)
        self.results.update(zip(cut.parts, results, strict=True))
        try:
            return shaped_call(self.module, inputs)
        finally:
            self.results.clear()


class _StandIn(nn.Module):
    def __init__(self, name: str, part: nn.Module, results: dict[str, Any]) -> None:
        super().__init__()
        # In a closure the part is neither copied nor stacked with the trainable weights.
        vars(self).update(_name=name, _results=results, _part=lambda: part)

    def forward(self, *_: Any, **__: Any) -> Any:
        return vars(self)["_results"][vars(self)["_name"]]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(vars(self)["_part"](), name)


def _copy_of_the_top(module: nn.Module) -> nn.Module:
    top = object.__new__(type(module))
    vars(top).update(vars(module) | {CHILDREN: copy.copy(children_of(module))})
    return top


def _blank(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return torch.full_like(leaf[:1], torch.nan) if leaf.is_floating_point() else leaf[:1].clone()


@torch.no_grad()
def _steadily(module: nn.Module, inputs: Inputs) -> Tensor:
    with all_seeded(0, tensors_in(inputs)[0].device):
        return call(module, map_inputs(torch.clone, inputs))
