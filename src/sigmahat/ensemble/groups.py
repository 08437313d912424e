"""The training loop, over a group of members that advance in one pass.

Adam works element by element and the members' losses are summed, so nothing couples them.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from sigmahat.core.dead_units import shrink
from sigmahat.core.early_pooling import pooling_early
from sigmahat.core.examples import Examples, Inputs, probe_of, spans, spread_rows
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.network import call, tensors_of, trainable, use_channels_last
from sigmahat.ensemble import replay, stack_sizes, stacks
from sigmahat.ensemble.gradients import MemberLosses, accumulate, fgsm_steps, penalise_and_clip
from sigmahat.ensemble.members import BatchOrder, Member, seeded
from sigmahat.ensemble.recipe import Recipe

_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Task:
    examples: Examples
    """Resident on the training device: a batch is one indexing operation."""
    likelihood: Likelihood
    recipe: Recipe

    @property
    def batch_size(self) -> int:
        return min(self.recipe.batch_size, len(self.examples))

    @property
    def device(self) -> torch.device:
        return self.examples.targets.device

    @cached_property
    def epsilons(self) -> list[Tensor]:
        return fgsm_steps(self.examples.inputs, self.recipe.fgsm) if self.recipe.fgsm else []

    @cached_property
    def recorder(self) -> replay.Recorder | None:
        return replay.recorder_for(self.device)


class Group(ABC):
    def __init__(self, members: Sequence[Member], task: Task) -> None:
        self.members, self.task, recipe = members, task, task.recipe
        self._orders = [BatchOrder(m, len(task.examples), recipe.shuffle) for m in members]
        self._losses = MemberLosses(task.likelihood, len(members), recipe.beta)
        penalties = [member.penalty(recipe) for member in members]
        self._l2 = self.weights()[0].new_tensor(penalties)
        self._adam_decays = not recipe.clip and set(penalties) == {recipe.l2}  # at no extra cost
        decay = recipe.l2 if self._adam_decays else 0
        # A step reads and writes these tensors alone, so that it can be recorded and replayed.
        on_gpu = task.device.type == "cuda"
        self._rate = self._l2.new_ones((), dtype=torch.float32 if on_gpu else torch.float64)
        self._rows = self._l2.new_zeros(len(members) * task.batch_size, dtype=torch.int64)
        self._total = torch.zeros_like(self._l2)
        self.optimizer = torch.optim.Adam(
            self.weights(), self._rate, weight_decay=decay, fused=True, capturable=on_gpu
        )

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """The weights and buffers that training changes, by name."""

    @abstractmethod
    def outputs(self, inputs: Inputs) -> Tensor:
        """Raw outputs for the members' batches, laid end to end."""

    @abstractmethod
    def write_back(self) -> None:
        """Put the trained weights into the networks that the group was made from."""

    def weights(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors().values() if tensor.requires_grad]

    def advance(self, steps: range) -> Tensor:
        """Take the steps; return each member's mean batch loss over them, plus its L2 term."""
        task, count, take_step = self.task, len(self.members), self._stepper()
        batches = [order.next_batches(len(steps), task.batch_size) for order in self._orders]
        self._total.zero_()
        for step, rows in zip(steps, torch.cat(batches, dim=1).to(task.device), strict=True):
            self._rows.copy_(rows)
            self._rate.fill_(task.recipe.rate(step))
            take_step()
        squares = sum(w.detach().square().reshape(count, -1).sum(1) for w in self.weights())
        return self._total / len(steps) + self._l2 / 2 * squares

    def _stepper(self) -> replay.Step:
        return self._step

    def _step(self) -> None:
        task, weights = self.task, self.optimizer.param_groups[0]["params"]
        batch = task.examples[self._rows]
        self._total += accumulate(self.outputs, self._losses, batch, task.epsilons)
        if not self._adam_decays:
            penalise_and_clip(weights, self._l2, task.recipe.clip)
        self.optimizer.step()
        for weight in weights:
            weight.grad = None

    def snapshot(self) -> dict[str, Tensor]:
        """All that `resume` needs to go on as if nothing had happened."""
        state = {} if self._losses.noise is None else {"noise": self._losses.noise}
        for name, tensor in self.tensors().items():
            state[f"value/{name}"] = self._full_size(name, tensor.detach())
            for key, moment in self.optimizer.state.get(tensor, {}).items():
                state[f"{key}/{name}"] = (
                    self._full_size(name, moment) if key in _MOMENTS else moment
                )
        return state

    @torch.no_grad()
    def resume(self, state: Mapping[str, Tensor], step: int) -> None:
        self._losses.noise = state["noise"].to(self.task.device) if "noise" in state else None
        for name, tensor in self.tensors().items():
            tensor.copy_(state.get(f"value/{name}", tensor))  # tracing drops unused buffers
            if f"step/{name}" in state:  # in the weight's layout, as fused Adam needs
                moments = {
                    k: torch.empty_like(tensor).copy_(state[f"{k}/{name}"]) for k in _MOMENTS
                }
                self.optimizer.state[tensor] = moments | {
                    "step": state[f"step/{name}"].to(tensor.device)
                }
        for order in self._orders:
            for span in spans(step, 1000):
                order.next_batches(span.stop - span.start, self.task.batch_size)

    def _full_size(self, name: str, tensor: Tensor) -> Tensor:
        return tensor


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

    def outputs(self, inputs: Inputs) -> Tensor:
        return self._forward(self._state, inputs)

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

    @torch.no_grad()
    def write_back(self) -> None:
        for index, network in enumerate(self._networks):
            for name, tensor in tensors_of(network).items():
                tensor.copy_(self._state[name][index])


class Solo(Group):
    """One member on its own, which suits any module and may shed dead units on the way."""

    def __init__(self, member: Member, network: nn.Module, task: Task) -> None:
        self._network = self._live = network
        self._positions: dict[str, Tensor] = {}
        self._probe = probe_of(task.examples.inputs)
        use_channels_last(network, self._probe)
        self._runner = pooling_early(network, self._probe)
        super().__init__([member], task)

    def tensors(self) -> dict[str, Tensor]:
        return tensors_of(self._live)

    def outputs(self, inputs: Inputs) -> Tensor:
        return call(self._runner, inputs)

    def advance(self, steps: range) -> Tensor:
        with seeded(self.members[0].seed_for(f"dropout from {steps.start}"), self.task.device):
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
            for key in moments.keys() & _MOMENTS:  # in the weight's layout, as fused Adam needs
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
    members: Sequence[Member], networks: Sequence[nn.Module], task: Task
) -> list[Group]:
    """Stack the members where that works and is faster; otherwise leave each on its own."""
    most = 1 if task.recipe.drop_dead_units else stack_sizes.most_members(networks[0])
    trial = spread_rows(task.examples.inputs, task.batch_size)
    if min(most, len(members)) > 1 and (stacker := stacks.fastest_stacker(networks, trial)):
        size = stack_sizes.stack_size(networks[0], stacker, trial)
        return [Stacked(members[s], networks[s], task, stacker) for s in spans(len(members), size)]
    return [Solo(member, network, task) for member, network in zip(members, networks, strict=True)]
