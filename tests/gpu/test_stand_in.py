"""The stand-in refuses what a GPU refuses. With a real GPU, these cases check that it does."""

import pytest
import torch
from stand_in import standing_in
from torch.nn.utils.rnn import pack_padded_sequence

ON_CPU = torch.arange(3)
REFUSED = {
    "mixed": lambda x: x + ON_CPU,
    "through a view": lambda x: x[None].detach().T * ON_CPU,
    "a gradient": lambda x: torch.autograd.grad(x.requires_grad_().sum(), x)[0] + ON_CPU,
    "under vmap": lambda x: torch.vmap(lambda row: row * ON_CPU)(x[None]),
    "a new tensor": lambda x: torch.cat([x.new_ones(2), torch.ones(2)]),
    "in place on a number": lambda x: torch.zeros(()).add_(x.sum()),
    "an index": lambda x: ON_CPU[x.long()],
    "index_select": lambda x: x.index_select(0, ON_CPU),
    "an array": lambda x: x.numpy(),
    "a generator": lambda x: x.normal_(generator=torch.Generator()),
    "integers": lambda x: x.long()[None] @ x.long()[:, None],
    "lengths": lambda x: pack_padded_sequence(x[None, :, None], x.long()),
}
ALLOWED = {
    "a number": lambda x: x * torch.tensor(2.0),
    "an index": lambda x: x[ON_CPU],
    "a copy": lambda x: x.copy_(ON_CPU),
    "a move": lambda x: ON_CPU.to(x),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses_and_remembers(name):
    def swallowed():
        with standing_in(), pytest.raises((RuntimeError, TypeError)):
            REFUSED[name](torch.ones(3, device="cuda"))

    with pytest.raises(AssertionError, match=r"test_stand_in\.py"):
        swallowed()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("name", REFUSED)
def test_a_gpu_refuses_the_same(name):
    with pytest.raises((RuntimeError, TypeError)):
        REFUSED[name](torch.ones(3, device="cuda"))


@pytest.mark.parametrize("name", ALLOWED)
def test_it_allows(gpu, name):
    assert ALLOWED[name](torch.ones(3, device=gpu)).device == gpu
    assert ON_CPU.is_cpu
