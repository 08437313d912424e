"""The training loop, over a group of members that advance in one pass.

Adam works element by element and the members' losses are summed, so nothing couples them.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sigmahat.core.dead_units import shrink
from sigmahat.core.examples import Examples, Inputs, map_inputs, probe_of
from sigmahat.core.likelihoods import Likelihood, normal_nll
from sigmahat.core.network import call, duplicate, trainable, use_channels_last
from sigmahat.ensemble.members import BatchOrder, Member, seeded
from sigmahat.ensemble.recipe import Recipe

# On a CPU, stacking pays while a step is mostly overhead and the stack stays in the cache.
_STACKED_WEIGHTS_ON_CPU = 200_000
_STACKED_WEIGHTS_ON_GPU = 20_000_000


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


class Group(ABC):
    def __init__(self, members: Sequence[Member], task: Task) -> None:
        self.members, self.task = members, task
        self._orders = [BatchOrder(m, len(task.examples), task.recipe.shuffle) for m in members]
        self.optimizer = torch.optim.Adam(self.weights(), weight_decay=task.recipe.l2, fused=True)
        self._noise: Tensor | None = None

    @abstractmethod
    def weights(self) -> list[Tensor]: ...

    @abstractmethod
    def outputs(self, inputs: Inputs) -> Tensor:
        """Raw outputs for the members' batches, laid end to end."""

    @abstractmethod
    def write_back(self) -> None:
        """Put the trained weights into the networks that the group was made from."""

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each member's mean loss on its batch."""
        count, likelihood = len(self.members), self.task.likelihood
        if not likelihood.needs_noise:
            return likelihood.nll(outputs, targets).view(count, -1).mean(1)
        # The noise follows each member's recent residuals, so that training ends at a minimum of
        # the objective that the Delta method assumes.
        squares = (outputs - targets.to(outputs)).square().view(count, -1, outputs.shape[1]).mean(1)
        latest = squares.detach().clamp_min(1e-20)
        self._noise = latest if self._noise is None else self._noise.lerp(latest, 0.1)
        return normal_nll(squares, self._noise)

    def advance(self, steps: range) -> Tensor:
        """Take the steps; return each member's mean batch loss over them, plus its L2 term."""
        task, count = self.task, len(self.members)
        batches = [order.next_batches(len(steps), task.batch_size) for order in self._orders]
        total = torch.zeros(count, device=task.device)
        for step, rows in zip(steps, torch.cat(batches, dim=1).to(task.device), strict=True):
            batch = task.examples[rows]
            losses = self._losses(self.outputs(batch.inputs), batch.targets)
            losses.sum().backward()
            self.optimizer.param_groups[0]["lr"] = task.recipe.rate(step)
            self.optimizer.step()
            self.optimizer.zero_grad()
            total += losses.detach()
        squares = sum(w.detach().square().reshape(count, -1).sum(1) for w in self.weights())
        return total / len(steps) + task.recipe.l2 / 2 * squares


class Stacked(Group):
    """Members as slices of stacked weights, so that each layer is one batched product."""

    def __init__(self, members: Sequence[Member], networks: Sequence[nn.Module], task: Task):
        self._networks = networks
        weights, buffers = torch.func.stack_module_state(list(networks))
        self._state = weights | buffers
        self._forward = torch.vmap(lambda state, inputs: call(networks[0], inputs, state))
        super().__init__(members, task)

    def weights(self) -> list[Tensor]:
        return [tensor for tensor in self._state.values() if tensor.requires_grad]

    def outputs(self, inputs: Inputs) -> Tensor:
        batches = map_inputs(lambda rows: rows.unflatten(0, (len(self.members), -1)), inputs)
        return self._forward(self._state, batches).flatten(0, 1)

    @torch.no_grad()
    def write_back(self) -> None:
        for index, network in enumerate(self._networks):
            for name, tensor in (*network.named_parameters(), *network.named_buffers()):
                tensor.copy_(self._state[name][index])


class Solo(Group):
    """One member on its own, which suits any module and may shed dead units on the way."""

    def __init__(self, member: Member, network: nn.Module, task: Task) -> None:
        self._network = self._live = network
        self._positions: dict[str, Tensor] = {}
        self._probe = probe_of(task.examples.inputs)
        use_channels_last(network, self._probe)
        super().__init__([member], task)

    def weights(self) -> list[Tensor]:
        return list(trainable(self._live).values())

    def outputs(self, inputs: Inputs) -> Tensor:
        return call(self._live, inputs)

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
            for key in moments.keys() - {"step"}:  # in the weight's layout, as fused Adam needs
                kept = moments[key].take(shrunk.positions[name])
                moments[key] = torch.empty_like(smaller[name]).copy_(kept)
            self.optimizer.state[smaller[name]] = moments
        self.optimizer.param_groups[0]["params"] = list(smaller.values())
        self._live = shrunk.module
        self._positions = {
            name: self._positions[name].take(positions) if self._positions else positions
            for name, positions in shrunk.positions.items()
        }

    @torch.no_grad()
    def write_back(self) -> None:
        if self._live is self._network:
            return
        for name, weight in self._live.named_parameters():
            self._network.get_parameter(name).zero_().put_(self._positions[name], weight)
        for name, buffer in self._live.named_buffers():
            self._network.get_buffer(name).copy_(buffer)


def form_groups(
    members: Sequence[Member], networks: Sequence[nn.Module], task: Task
) -> list[Group]:
    """Stack the members where that works and is faster; otherwise leave each on its own."""
    size = _stack_size(networks[0], task)
    if size > 1 and len(members) > 1 and _can_stack(members, networks, task):
        starts = range(0, len(members), size)
        return [Stacked(members[i : i + size], networks[i : i + size], task) for i in starts]
    return [Solo(member, network, task) for member, network in zip(members, networks, strict=True)]


def _stack_size(network: nn.Module, task: Task) -> int:
    on_cpu = task.device.type == "cpu"
    # Stacked convolutions become grouped ones, which a CPU runs slower than a loop.
    convolves = any(weight.ndim > 2 for weight in network.parameters())
    if task.recipe.drop_dead_units or (on_cpu and convolves):
        return 1
    room = _STACKED_WEIGHTS_ON_CPU if on_cpu else _STACKED_WEIGHTS_ON_GPU
    return room // sum(weight.numel() for weight in network.parameters())


def _can_stack(members: Sequence[Member], networks: Sequence[nn.Module], task: Task) -> bool:
    """Whether a stack of two gives each member the gradient that it would get alone.

    vmap refuses control flow, some layers, and random draws, which must be a member's own.
    """
    # vmap honours padding_idx for the first member only, which a trial batch might not show.
    padded = any(getattr(layer, "padding_idx", None) is not None for layer in networks[0].modules())
    if padded or len({repr(network) for network in networks}) > 1:
        return False

    rows, alone = torch.arange(task.batch_size), duplicate(networks[1])
    try:
        trial = Stacked(members[:2], networks[:2], task)
        outputs = trial.outputs(task.examples[rows.repeat(2)].inputs)[len(rows) :]
        parts = torch.autograd.grad(outputs.sum(), trial.weights(), materialize_grads=True)
    except (RuntimeError, TypeError, ValueError):
        return False
    stacked = torch.cat([part[1].flatten() for part in parts])
    outputs, weights = call(alone, task.examples[rows].inputs), list(trainable(alone).values())
    parts = torch.autograd.grad(outputs.sum(), weights, materialize_grads=True)
    expected = torch.cat([part.flatten() for part in parts])
    return bool((stacked - expected).norm() <= 1e-2 * expected.norm())
