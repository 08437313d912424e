"""The raw outputs of many networks for the same inputs."""

import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sigmahat.core.dead_units import streamlined
from sigmahat.core.examples import Inputs, map_inputs, probe_of, row_count, spans
from sigmahat.core.modes import differentiating, evaluating, exact_arithmetic
from sigmahat.core.network import outputs_for, placed, rows_at_once
from sigmahat.core.quick_products import quick_products
from sigmahat.ensemble import stack_sizes, stacks
from sigmahat.ensemble.members import Member

_MANY_ROWS = 16  # for fewer, the quick products take longer to set up than they save


class _Proven(NamedTuple):
    networks: list[weakref.ref[nn.Module]]
    forward: stacks.Forward | None


# Proving a stack right takes longer than a small prediction. Weights are read afresh at each call.
_proven: weakref.WeakKeyDictionary[nn.Module, _Proven] = weakref.WeakKeyDictionary()
_in_use = threading.RLock()  # a stack's forward holds the weights that it was given


def output_blocks(
    members: Sequence[Member], networks: Sequence[nn.Module], inputs: Inputs
) -> Iterator[Tensor]:
    """Raw outputs [some members, n, width] in turn, in float64."""
    size = rows_at_once(networks[0], inputs) // row_count(inputs)
    size = min(size, len(networks), stack_sizes.most_members(networks[0]))
    forward = _stacked_forward(networks, inputs) if size > 1 else None
    width, products = None, quick_products if row_count(inputs) >= _MANY_ROWS else nullcontext
    for span in spans(len(networks), size if forward else 1):
        with exact_arithmetic(), products():
            if forward:
                block = _together(forward, networks[span], inputs)
            else:
                block = outputs_for(streamlined(networks[span.start], inputs), inputs)[None]
        if not (block := block.double()).sum().isfinite():
            broken = members[span][int(block.sum((1, 2)).isfinite().int().argmin())]
            raise FloatingPointError(
                f"Member {broken.index} gives NaN or infinity. Check that these inputs are "
                "scaled like the training data."
            )
        if (width := width or block.shape[2]) != block.shape[2]:
            raise ValueError(
                f"Member {members[span.start].index} has {block.shape[2]} outputs and the first "
                f"has {width}. Give all members the same outputs."
            )
        yield block


@torch.no_grad()
def _together(forward: stacks.Forward, networks: Sequence[nn.Module], inputs: Inputs) -> Tensor:
    repeated = map_inputs(
        lambda rows: rows.repeat(len(networks), *[1] * (rows.ndim - 1)), placed(inputs, networks[0])
    )
    with _in_use:
        outputs = forward(stacks.state_of(networks), repeated)
    return outputs.unflatten(0, (len(networks), -1)).cpu()


def _stacked_forward(networks: Sequence[nn.Module], inputs: Inputs) -> stacks.Forward | None:
    team, known = list(map(weakref.ref, networks)), _proven.get(networks[0])
    if known is None or known.networks[: len(team)] != team:
        known = _proven[networks[0]] = _Proven(team, _prove(networks, probe_of(inputs)))
    return known.forward


def _prove(networks: Sequence[nn.Module], probe: Inputs) -> stacks.Forward | None:
    """Networks from elsewhere may differ in more than their weights, so each is compared."""
    expected = [outputs_for(network, probe) for network in networks]
    try:
        with (
            warnings.catch_warnings(action="error"),  # vmap warns where it has to loop
            differentiating(),
            evaluating(nn.ModuleList(networks[:2])),
        ):
            trial = map_inputs(torch.clone, placed(probe, networks[0]))
            if not (stacker := stacks.fastest_stacker(networks, trial)):
                return None
            forward = stacker(networks[0])
        pairs = zip(_together(forward, networks, probe), expected, strict=True)
        return forward if all((a - b).norm() <= 1e-5 * b.norm() for a, b in pairs) else None
    except (RuntimeError, KeyError, Warning):  # such as weights that don't stack
        return None
