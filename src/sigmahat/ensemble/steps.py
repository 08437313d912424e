"""The training loop, over a group of members that advance in one pass.

Adam works element by element and the members' losses are summed, so nothing couples them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sigmahat.core.examples import Batches, Examples
from sigmahat.core.inputs import Inputs, spans
from sigmahat.core.likelihoods import Likelihood
from sigmahat.core.random_state import all_seeded, seeded
from sigmahat.ensemble import replay
from sigmahat.ensemble.gradients import MemberLosses, accumulate, fgsm_steps, penalise_and_clip
from sigmahat.ensemble.members import BatchOrder, Member
from sigmahat.ensemble.recipe import Recipe

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Task:
    examples: Batches
    """If they are `Examples`, a batch is one indexing operation on the training device."""
    likelihood: Likelihood
    recipe: Recipe

    @property
    def batch_size(self) -> int:
        return min(self.recipe.batch_size, len(self.examples))

    @property
    def device(self) -> torch.device:
        return self.examples.sample.targets.device

    @cached_property
    def epsilons(self) -> list[Tensor]:
        return fgsm_steps(self.examples.sample.inputs, self.recipe.fgsm) if self.recipe.fgsm else []

    @cached_property
    def recorder(self) -> replay.Recorder | None:
        return replay.recorder_for(self.device)


class Group(ABC):
    def __init__(self, members: Sequence[Member], task: Task) -> None:
        self.members, self.task, recipe = members, task, task.recipe
        self._orders = [
            BatchOrder(m, len(task.examples), recipe.shuffle, task.examples.groups) for m in members
        ]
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
    def _stepper(self) -> replay.Step:
        """What takes one step on the current rows, at the current rate."""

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

    def _own_draws(self, steps: range) -> AbstractContextManager[None]:
        """For a group of one, so that its dropout and augmentation are the member's own."""
        seed = self.members[0].seed_for(f"dropout from {steps.start}")
        if isinstance(self.task.examples, Examples):
            return seeded(seed, self.task.device)
        return all_seeded(seed % 2**32, self.task.device)  # NumPy takes no larger seed

    def _step_by_autograd(self, forward: Callable[[Inputs], Tensor]) -> None:
        """`forward` gives the raw outputs for the members' batches, laid end to end."""
        task, weights = self.task, self.optimizer.param_groups[0]["params"]
        batch = task.examples.drawn(self._rows)
        self._total += accumulate(forward, self._losses, batch, task.epsilons)
        for weight in weights:
            if weight.grad is not None and weight.grad.is_sparse:  # the penalty moves every row
                weight.grad = weight.grad.to_dense()
        self._penalise(weights)
        self.optimizer.step()
        for weight in weights:
            weight.grad = None

    def _penalise(self, weights: Sequence[Tensor]) -> None:
        if not self._adam_decays:
            penalise_and_clip(weights, self._l2, self.task.recipe.clip)

    def snapshot(self) -> dict[str, Tensor]:
        """All that `resume` needs to go on as if nothing had happened."""
        state = {} if self._losses.noise is None else {"noise": self._losses.noise}
        for name, tensor in self.tensors().items():
            state[f"value/{name}"] = self._full_size(name, tensor.detach())
            for key, moment in self.optimizer.state.get(tensor, {}).items():
                state[f"{key}/{name}"] = self._full_size(name, moment) if key in MOMENTS else moment
        return state

    @torch.no_grad()
    def resume(self, state: Mapping[str, Tensor], step: int) -> None:
        self._losses.noise = state["noise"].to(self.task.device) if "noise" in state else None
        for name, tensor in self.tensors().items():
            tensor.copy_(state.get(f"value/{name}", tensor))  # tracing drops unused buffers
            if f"step/{name}" in state:  # in the weight's layout, as fused Adam needs
                moments = {k: torch.empty_like(tensor).copy_(state[f"{k}/{name}"]) for k in MOMENTS}
                self.optimizer.state[tensor] = moments | {
                    "step": state[f"step/{name}"].to(tensor.device)
                }
        for order in self._orders:
            for span in spans(step, 1000):
                order.next_batches(span.stop - span.start, self.task.batch_size)

    def _full_size(self, name: str, tensor: Tensor) -> Tensor:
        return tensor
