"""Training of plain multilayer perceptrons on a CPU, without modules or autograd, which take most
of such a network's step."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from sigmahat.core.torch_internals import fused_adam
from sigmahat.ensemble import replay, stacks
from sigmahat.ensemble.dense_layers import Dense, Spec, stacked_layer
from sigmahat.ensemble.dense_losses import losses_and_gradient
from sigmahat.ensemble.members import Member
from sigmahat.ensemble.steps import MOMENTS, Group, Task


class DenseStack(Group):
    def __init__(
        self,
        members: Sequence[Member],
        networks: Sequence[nn.Module],
        task: Task,
        specs: Sequence[Spec],
    ) -> None:
        self._networks, self._state = networks, stacks.state_of(networks)
        self._layers = [stacked_layer(spec, self._state) for spec in specs]
        self._examples = task.examples.sample
        assert isinstance(self._examples.inputs, Tensor)
        self._inputs = self._examples.inputs
        super().__init__(members, task)

    def tensors(self) -> dict[str, Tensor]:
        return self._state

    def write_back(self) -> None:
        stacks.write_back(self._state, self._networks)

    def advance(self, steps: range) -> Tensor:
        with self._own_draws(steps):
            return super().advance(steps)

    def _stepper(self) -> replay.Step:
        """Adam's kernel is called directly, as `optimizer.step` takes longer to get to it than it
        takes to run. The optimiser still holds the state, for checkpoints."""
        weights, settings = self.weights(), self.optimizer.defaults
        states = [self.optimizer.state[weight] for weight in weights]
        count = states[0].get("step", torch.zeros((), dtype=torch.float32))
        for weight, state in zip(weights, states, strict=True):
            state |= {key: torch.zeros_like(weight) for key in MOMENTS} | state | {"step": count}
        adam = partial(
            fused_adam,
            [weight.detach() for weight in weights],
            [weight.grad for weight in weights if weight.grad is not None],
            *([state[key] for state in states] for key in MOMENTS),
            [],
            [count] * len(weights),
            lr=self._rate,
            beta1=settings["betas"][0],
            beta2=settings["betas"][1],
            weight_decay=settings["weight_decay"],
            eps=settings["eps"],
            amsgrad=False,
            maximize=False,
        )

        def step() -> None:
            with torch.inference_mode():  # which spares each operation autograd's bookkeeping
                self._find_gradients()
                self._penalise(weights)
                count.add_(1)
                adam()

        return step

    def _find_gradients(self) -> None:
        task, shape = self.task, (len(self.members), self.task.batch_size, -1)
        inputs = self._inputs.index_select(0, self._rows).reshape(shape)
        targets, weights = (
            self._examples.targets.index_select(0, self._rows),
            self._examples.weights,
        )
        weights = None if weights is None else weights.index_select(0, self._rows)
        losses, by_inputs = self._pass(inputs, targets, weights, adversarial=False)
        self._total += losses
        if task.epsilons:
            moved = inputs.addcmul(task.epsilons[0].flatten(), by_inputs.sign_())
            self._pass(moved, targets, weights, adversarial=True)

    def _pass(
        self, values: Tensor, targets: Tensor, weights: Tensor | None, adversarial: bool
    ) -> tuple[Tensor, Tensor]:
        """Forward and backward. Returns the losses and, if FGSM needs it, the inputs' gradient."""
        for layer in self._layers:
            values = layer.forward(values)
        losses, gradient = losses_and_gradient(self._losses, values, targets, weights, adversarial)
        for layer in reversed(self._layers):
            if isinstance(layer, Dense):
                layer.note_gradient(gradient, adding=adversarial)
            if layer is not self._layers[0] or (self.task.epsilons and not adversarial):
                gradient = layer.backward(gradient)
        return losses, gradient
