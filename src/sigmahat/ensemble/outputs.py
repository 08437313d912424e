"""The raw outputs of many networks for the same inputs."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from sigmahat.core.batch_sizes import rows_at_once
from sigmahat.core.closeness import are_close
from sigmahat.core.devices import CPU
from sigmahat.core.frozen import FEATURE_BYTES, Cut, Rest
from sigmahat.core.inputs import (
    Inputs,
    map_inputs,
    probe_of,
    row_count,
    spans,
    take_rows,
    tensors_in,
)
from sigmahat.core.modes import differentiating, evaluating, exact_arithmetic
from sigmahat.core.network import duplicate, outputs_for, placed
from sigmahat.core.placement import require_batch_axis
from sigmahat.core.precision import cpu_may_round
from sigmahat.core.quick_products import quick_products
from sigmahat.core.streamlining import streamlined
from sigmahat.core.turns import own_turn
from sigmahat.ensemble import stack_sizes, stacks
from sigmahat.ensemble.members import Member
from sigmahat.ensemble.plain_layers import plain_outputs
from sigmahat.ensemble.same_architecture import alike, is_comparable

_MANY_ROWS = 16  # for fewer, the quick products take longer to set up than they save


class _Kind:
    """What holds for networks like one, and takes longer to find out than a small prediction."""

    def __init__(self, network: nn.Module, inputs: Inputs) -> None:
        require_batch_axis(network, inputs)
        self.case, self._probe = _case(network, inputs), placed(probe_of(inputs), network)
        self.rows = rows_at_once(network, self._probe)
        self.most = stack_sizes.most_members(network) if is_comparable(network) else 1
        self._template: nn.Module | None = None
        self._forward: stacks.Forward | None = None
        self._cuts: list[Cut | None] = []

    def can_stack(self, networks: Sequence[nn.Module]) -> bool:
        """Asked at each call, as the networks are the user's to change."""
        if self._template is None or not alike(self._template, networks):
            if not (is_comparable(networks[0]) and alike(networks[0], networks)):
                return False
            self._prove(networks)
        return self._forward is not None

    @differentiating()
    def _prove(self, networks: Sequence[nn.Module]) -> None:
        pair, self._forward = [duplicate(each).eval() for each in networks[:2]], None
        self._template = pair[0]
        with suppress(Exception), warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # vmap has to loop
            stacker = stacks.fastest_stacker(pair, map_inputs(torch.clone, self._probe))
            self._forward = stacker(pair[0]) if stacker else None

    def after_frozen_layers(
        self, networks: Sequence[nn.Module], inputs: Inputs
    ) -> tuple[Sequence[nn.Module], Inputs]:
        """What follows them in each network, and its inputs, if the networks share them."""
        if not self._cuts:
            with differentiating(), evaluating(networks[0]):
                self._cuts.append(Cut.find(networks[0], self._probe))
        if not (cut := self._cuts[0]) or not cut.is_shared_by(networks):
            return networks, inputs
        batches = (take_rows(inputs, span) for span in spans(row_count(inputs), cut.batch_size))
        if not (features := cut.features(networks[0], batches, row_count(inputs), FEATURE_BYTES)):
            return networks, inputs
        rests, row = [Rest(network, cut) for network in networks], slice(1)
        with suppress(Exception):  # wrapped networks need not be wired alike
            whole = (outputs_for(each, take_rows(inputs, row)) for each in networks[1:])
            parts = (outputs_for(each, take_rows(features, row)) for each in rests[1:])
            if all(map(are_close, parts, whole)):
                return rests, features
        return networks, inputs

    @torch.no_grad()
    def together(self, networks: Sequence[nn.Module], inputs: Inputs) -> Tensor:
        def repeated(rows: Tensor) -> Tensor:
            return rows.repeat(len(networks), *[1] * (rows.ndim - 1))

        # The plain way serves weights that differ in shape, and reports the user's own errors.
        with suppress(Exception):
            assert self._forward
            state, batch = stacks.state_of(networks), placed(inputs, networks[0])
            outputs = self._forward(state, map_inputs(repeated, batch))
            return outputs.unflatten(0, (len(networks), -1)).cpu()
        return torch.stack([outputs_for(network, inputs) for network in networks])


_kinds: WeakKeyDictionary[nn.Module, _Kind] = WeakKeyDictionary()


def _case(network: nn.Module, inputs: Inputs) -> list[Any]:
    weight = next(network.parameters())
    # Batches that are padded to about the same length are one case.
    sizes = ([size.bit_length() for size in tensor.shape[1:]] for tensor in tensors_in(inputs))
    return [weight.device, weight.dtype, *sizes]


def output_blocks(
    members: Sequence[Member], networks: Sequence[nn.Module], inputs: Inputs
) -> Iterator[Tensor]:
    """Raw outputs [some members, n, width] in turn, in float64."""
    with own_turn():
        is_exact = not cpu_may_round()  # setting the flags would take longer than these products
        with _products(CPU, row_count(inputs)):
            plain = plain_outputs(networks, inputs) if is_exact else None
    done, width = 0, None
    for block in _blocks(networks, inputs) if plain is None else [plain]:
        if not math.isfinite((block := block.double()).sum()):
            broken = members[done + int(block.sum((1, 2)).isfinite().int().argmin())]
            raise FloatingPointError(
                f"Member {broken.index} gives NaN or infinity. Check that these inputs are "
                "scaled like the training data."
            )
        if (width := width or block.shape[2]) != block.shape[2]:
            raise ValueError(
                f"Member {members[done].index} has {block.shape[2]} outputs and the first "
                f"has {width}. Give all members the same outputs."
            )
        done += block.shape[0]
        yield block


def _products(device: torch.device, rows: int) -> AbstractContextManager[None]:
    return quick_products(device) if rows >= _MANY_ROWS else nullcontext()


def _blocks(networks: Sequence[nn.Module], inputs: Inputs) -> Iterator[Tensor]:
    count = row_count(inputs)
    with exact_arithmetic():  # never across a yield, where the caller may stop
        kind = _kinds.get(networks[0])
        if kind is None or kind.case != _case(networks[0], inputs):
            kind = _kinds[networks[0]] = _Kind(networks[0], inputs)
        size = min(kind.rows // count, len(networks), kind.most)
        stacked = size > 1 and kind.can_stack(networks)
        if not stacked and len(networks) > 1 and count >= _MANY_ROWS:
            networks, inputs = kind.after_frozen_layers(networks, inputs)
    for span in spans(len(networks), size if stacked else 1):
        with exact_arithmetic(), _products(kind.case[0], count):
            if stacked:
                block = kind.together(networks[span], inputs)
            else:
                network = streamlined(networks[span.start], inputs)
                block = outputs_for(network, inputs, kind.rows)[None]
        yield block
