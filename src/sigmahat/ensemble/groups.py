"""The ways that members advance together: stacked, or each on its own."""

from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from sigmahat.core.dead_units import shrink
from sigmahat.core.devices import gist
from sigmahat.core.early_pooling import pooling_early
from sigmahat.core.examples import Examples
from sigmahat.core.inputs import probe_of, spans, spread_rows
from sigmahat.core.layouts import use_channels_last
from sigmahat.core.network import call, tensors_of, trainable
from sigmahat.ensemble import replay, stack_sizes, stacks
from sigmahat.ensemble.dense_layers import Spec, perceptron_layers
from sigmahat.ensemble.dense_stack import DenseStack
from sigmahat.ensemble.members import Member
from sigmahat.ensemble.steps import MOMENTS, Group, Task

WORTH_COMPILING = 100_000  # steps of all members together, which save what Triton's compiler takes


class StackError(Exception):
    """A stack failed on its device, though its members might train in stacks of `smaller`."""

    def __init__(self, cause: RuntimeError, members: int) -> None:
        super().__init__(gist(cause))
        self.smaller = members // 2 if isinstance(cause, torch.OutOfMemoryError) else 1


class Stacked(Group):
    """Members as slices of stacked weights."""

    def __init__(
        self,
        members: Sequence[Member],
        networks: Sequence[nn.Module],
        task: Task,
        stacker: stacks.Stacker,
    ) -> None:
        self._networks, self._state = networks, stacks.state_of(networks)
        self._forward = stacker(networks[0])
        super().__init__(members, task)

    def tensors(self) -> dict[str, Tensor]:
        return self._state

    def advance(self, steps: range) -> Tensor:
        try:
            return super().advance(steps)
        except RuntimeError as error:
            raise StackError(error, len(self.members)) from error

    def _step(self) -> None:
        self._step_by_autograd(partial(self._forward, self._state))

    def _stepper(self) -> replay.Step:
        return self._recorded or self._step

    @cached_property
    def _recorded(self) -> replay.Step | None:
        if not (record := self.task.recorder):
            return None
        before = {name: tensor.clone() for name, tensor in self.snapshot().items()}
        self._rate.zero_()
        recorded = record(self._step)
        self.optimizer.zero_grad()  # a trial may have been broken off
        # Undo the trial steps in place. For Adam and the noise, zero is the state before any.
        for name, tensor in self.snapshot().items():
            tensor.copy_(before.get(name, tensor.new_zeros(())))
        return recorded

    def write_back(self) -> None:
        stacks.write_back(self._state, self._networks)


class Solo(Group):
    """One member on its own, which suits any module and may shed dead units on the way."""

    def __init__(self, member: Member, network: nn.Module, task: Task) -> None:
        self._network = self._live = network
        self._positions: dict[str, Tensor] = {}
        self._probe = probe_of(task.examples.sample.inputs)
        use_channels_last(network, self._probe)
        self._runner = pooling_early(network, self._probe)
        super().__init__([member], task)

    def tensors(self) -> dict[str, Tensor]:
        return tensors_of(self._live)

    def _stepper(self) -> replay.Step:
        return partial(self._step_by_autograd, partial(call, self._runner))

    def advance(self, steps: range) -> Tensor:
        with self._own_draws(steps):
            if self.task.recipe.drop_dead_units:
                self._drop_dead_units()
            return super().advance(steps)

    def _drop_dead_units(self) -> None:
        shrunk = shrink(self._live, self._probe)
        if shrunk is None:
            return
        smaller = trainable(shrunk.module)
        for name, weight in trainable(self._live).items():
            moments = self.optimizer.state.pop(weight, {})
            for key in moments.keys() & MOMENTS:  # in the weight's layout, as fused Adam needs
                kept = moments[key].take(shrunk.positions[name])
                moments[key] = torch.empty_like(smaller[name]).copy_(kept)
            self.optimizer.state[smaller[name]] = moments
        self.optimizer.param_groups[0]["params"] = list(smaller.values())
        self._live, self._runner = shrunk.module, pooling_early(shrunk.module, self._probe)
        self._positions = {
            name: self._positions[name].take(positions) if self._positions else positions
            for name, positions in shrunk.positions.items()
        }

    def _full_size(self, name: str, tensor: Tensor) -> Tensor:
        if name not in self._positions:
            return tensor
        zeros = tensor.new_zeros(self._network.get_parameter(name).shape)
        return zeros.put_(self._positions[name], tensor)

    @torch.no_grad()
    def write_back(self) -> None:
        if self._live is not self._network:
            whole = tensors_of(self._network)
            for name, tensor in self.tensors().items():
                if name in whole:  # tracing turns constants into buffers
                    whole[name].copy_(self._full_size(name, tensor))


def form_groups(
    members: Sequence[Member], networks: Sequence[nn.Module], task: Task, largest: int
) -> list[Group]:
    """Stack up to `largest` where that works and is faster; otherwise leave each on its own."""
    if not isinstance(task.examples, Examples):  # a batch's padding and draws are a member's own
        return [Solo(*pair, task) for pair in zip(members, networks, strict=True)]
    most = 1 if task.recipe.drop_dead_units else stack_sizes.most_members(networks[0])
    if specs := _shared_perceptron(networks, task):
        size = 1 if any(spec.kind is nn.Dropout for spec in specs) else most
        return [DenseStack(members[s], networks[s], task, specs) for s in spans(len(members), size)]
    trial = spread_rows(task.examples.inputs, task.batch_size)
    gains = len(members) > 1 or task.recorder  # even a stack of one can be recorded
    is_long = len(members) * task.recipe.steps >= WORTH_COMPILING
    stacks_pay = gains and min(most, largest) > 1
    if stacks_pay and (stacker := stacks.fastest_stacker(networks, trial, may_compile=is_long)):
        size = min(largest, stack_sizes.stack_size(networks[0], stacker, trial))
        return [Stacked(members[s], networks[s], task, stacker) for s in spans(len(members), size)]
    return [Solo(member, network, task) for member, network in zip(members, networks, strict=True)]


def _shared_perceptron(networks: Sequence[nn.Module], task: Task) -> list[Spec] | None:
    if task.recorder or task.recipe.drop_dead_units:  # a recorded step has no overhead to save
        return None
    first, *others = (
        perceptron_layers(network, task.examples.sample.inputs) for network in networks
    )
    return first if all(each == first for each in others) else None
