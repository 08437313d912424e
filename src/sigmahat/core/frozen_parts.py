"""Which parts of a network give the same for an example every time: those that are frozen, draw
nothing, and come before every trainable weight."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sigmahat.core.closeness import are_close
from sigmahat.core.inputs import Inputs, map_inputs, row_count, take_rows
from sigmahat.core.network import call, duplicate, trainable
from sigmahat.core.random_state import all_seeded
from sigmahat.core.torch_internals import tree_leaves, tree_map_only, writes_to

_WORTH_SKIPPING = 0.2  # of the multiply-adds in a forward pass


@contextmanager
def watching(module: nn.Module, names: Collection[str]) -> Iterator[dict[str, list[Any]]]:
    """Copies of what the named parts return, at each of their calls."""
    results: dict[str, list[Any]] = defaultdict(list)

    def note(name: str) -> Any:
        return lambda _, __, output: results[name].append(_copied(output))

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(module.get_submodule(name).register_forward_hook(note(name)))
        yield results


def steady_parts(module: nn.Module, probe: Inputs) -> dict[str, Any]:
    """The largest such parts in the module's present mode, with their outputs for `probe`. None if
    they do little of its work."""
    twin, rows = duplicate(module), torch.arange(row_count(probe)).flip(0)[1:]
    parts = {name: part for name, part in twin.named_modules() if name}
    before = {name: _state(part) for name, part in twin.named_modules()}
    first = _results(twin, parts, probe, 0)
    for weight in trainable(twin).values():  # shows what depends on them without a gradient
        weight.data = weight.data + 0.1 * torch.arange(weight.numel()).sin().view_as(weight).to(
            weight
        )
    second = _results(twin, parts, take_rows(probe, rows), 1)
    changed = {name for name, part in twin.named_modules() if _state(part) != before[name]}

    def is_steady(name: str) -> bool:
        if trainable(parts[name]) or any(is_within(each, name) for each in changed):
            return False
        if not len(first[name]) == len(second[name]) == 1:
            return False
        pairs = zip(tree_leaves(first[name]), tree_leaves(second[name]), strict=True)
        return all(_is_the_same(one, other, rows) for one, other in pairs)

    steady: dict[str, Any] = {}
    for name in parts:  # each comes before its own parts
        if not any(is_within(name, each) for each in steady) and is_steady(name):
            steady[name] = first[name][0]
    work = {name: _work(part, first[name]) for name, part in parts.items()}
    skipped = sum(work[name] for name in work if any(is_within(name, each) for each in steady))
    # What holds a skipped part is copied, so a count that it keeps would be lost.
    counts = any(is_within(name, each) for name in steady for each in changed)
    return steady if skipped > _WORTH_SKIPPING * sum(work.values()) and not counts else {}


def is_within(name: str, part: str) -> bool:
    return not part or f"{name}.".startswith(f"{part}.")


def _results(
    module: nn.Module, names: Collection[str], inputs: Inputs, seed: int
) -> dict[str, list[Any]]:
    device = next(module.parameters()).device
    with torch.no_grad(), all_seeded(seed, device), watching(module, names) as results:
        call(module, map_inputs(torch.clone, inputs))
    return results


def _is_the_same(one: Any, other: Any, rows: Tensor) -> bool:
    """`other` is from another batch, with these rows of the first."""
    if not isinstance(one, Tensor):
        return isinstance(one, int | float | None) and one == other
    return one.shape[:1] == (len(rows) + 1,) and are_close(other, one[rows])


def _state(part: nn.Module) -> list[Any]:
    numbers = [value for value in vars(part).values() if isinstance(value, int | float)]
    return [*numbers, *(writes_to(buffer) for buffer in part.buffers(recurse=False))]


def _work(part: nn.Module, outputs: list[Any]) -> int:
    sizes = [w[0].numel() for w in part.parameters(recurse=False) if w.ndim > 1]
    return sum(sizes) * sum(t.numel() for t in tree_leaves(outputs) if isinstance(t, Tensor))


def _copied(output: Any) -> Any:
    """The model may go on to change it in place."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), output)
