"""How many bits torch may drop from float32 products, set for a block and then put back.

torch has an older and a newer interface to this. The older one's getters raise where the two
disagree, and Lightning and other threads call them, so a block sets both. In the newer one a
setting of "none" inherits from a general setting, and reads as that.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from sigmahat.core.turns import own_turn

_backends: Any = torch.backends
_GENERAL = (_backends, _backends.cudnn)  # the latter is for all of CUDA
_PRODUCTS = (_backends.cuda.matmul, _backends.mkldnn.matmul)
_ONEDNN = (_backends.mkldnn.conv, _backends.mkldnn.rnn)
_CUDNN = (_backends.cudnn.conv, _backends.cudnn.rnn)
_chosen: list[str] = []


@contextmanager
def true_float32(with_cudnn: bool) -> Iterator[None]:
    """Nothing that is already exact is touched."""
    with own_turn(), ExitStack() as restore:
        products = not _chosen and (_rounds(_PRODUCTS) or _matmul_precision() != "highest")
        onednn, cudnn = _rounds(_ONEDNN), with_cudnn and _rounds(_CUDNN)
        with ExitStack() as briefly:  # to read each kernel's own setting, and not what it inherits
            if products or onednn or cudnn:
                _set_each(_GENERAL, "none", restore if cudnn else briefly)
            if products:
                _set_matmul_precision("highest", restore)
            if onednn:
                _set_each(_ONEDNN, "ieee", restore)
            if cudnn:
                _forbid_tf32_in_cudnn(restore)
        yield


@contextmanager
def matmul_precision(level: str) -> Iterator[None]:
    """For a caller who knows that this level loses nothing here, so `true_float32` leaves it."""
    with own_turn(), ExitStack() as restore:
        _set_each(_GENERAL, "none", restore)
        _set_matmul_precision(level, restore)
        _chosen.append(level)
        restore.callback(_chosen.pop)
        yield


def cpu_may_round() -> bool:
    return _rounds((_PRODUCTS[1], _ONEDNN[0]))


def _rounds(kernels: Sequence[Any]) -> bool:
    return any(each.fp32_precision not in ("none", "ieee") for each in kernels)


def _set_each(owners: Sequence[Any], value: str, restore: ExitStack) -> None:
    for owner in owners:
        if (before := owner.fp32_precision) != value:
            restore.callback(setattr, owner, "fp32_precision", before)
            owner.fp32_precision = value


def _put_back_later(owners: Sequence[Any], restore: ExitStack) -> None:
    for owner in owners:
        restore.callback(setattr, owner, "fp32_precision", owner.fp32_precision)


def _matmul_precision() -> str | None:
    with suppress(RuntimeError):
        return torch.get_float32_matmul_precision()
    return None


def _set_matmul_precision(level: str, restore: ExitStack) -> None:
    _put_back_later(_PRODUCTS, restore)
    if not _matmul_precision():
        _set_each(_PRODUCTS, "ieee", restore)  # with which no older setting disagrees
    restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision(level)


def _forbid_tf32_in_cudnn(restore: ExitStack) -> None:
    _put_back_later(_CUDNN, restore)
    allowed = False
    with suppress(RuntimeError):
        for each in _CUDNN:
            each.fp32_precision = "tf32"
        allowed = _backends.cudnn.allow_tf32  # which now raises only if it is False
    restore.callback(setattr, _backends.cudnn, "allow_tf32", allowed)
    _backends.cudnn.allow_tf32 = False
