"""What a GPU refuses and a CPU allows."""

import torch
from torch import Tensor
from torch.backends import cuda, cudnn

CPU = torch.device("cpu")

_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
# Their further tensors may be anywhere: only a shape is read, or the values are copied over.
_FIRST_DECIDES = {"copy_", "expand_as", "view_as", "reshape_as", "__deepcopy__", "is_same_size"}
_FIRST_DECIDES |= {"_has_compatible_shallow_copy_type"}
# Their second tensor, if of integers, must be on the CPU.
_WITH_LENGTHS = {"_pack_padded_sequence", "_pad_packed_sequence", "tensor_split", *_RECURRENT}
_NO_SCALARS = {"stack", "cat", "concat", "equal", "dot", "index_select", "gather"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "matmul", "__matmul__", "mv", "linear"}
_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
_WAITING = {"item", "tolist", "__bool__", "__float__", "__int__", "nonzero", "equal", "unique"}
_WAITING |= {"linalg_cholesky", "linalg_eigh", "linalg_inv", "linalg_solve", "linalg_svd"}


def common_device(runtime, name, args, given, home):
    """Where an operation runs. A CPU tensor without axes counts as a number."""
    homes = list(map(home, given))
    if not (gpus := set(homes) - {CPU}):
        return CPU
    if name in _FIRST_DECIDES:
        return homes[0]
    if name in ("__getitem__", "__setitem__"):
        return _of_indexing(runtime, name, args, given, homes)
    if name in _WITH_LENGTHS and len(given) > 1 and not given[1].is_floating_point():
        if homes[1] != CPU:
            runtime.refuse(f"{name}: the lengths must be on the CPU")
        given, homes = given[:1] + given[2:], homes[:1] + homes[2:]
    on_cpu = [tensor for tensor, device in zip(given, homes, strict=True) if device == CPU]
    writes_there = homes[0] == CPU and _is_in_place(name)
    if len(gpus) > 1 or writes_there or any(t.ndim or name in _NO_SCALARS for t in on_cpu):
        runtime.refuse(f"{name}: tensors on {' and '.join(sorted(set(map(str, homes))))}")
    return gpus.pop()


def _is_in_place(name):
    operators = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__", "__ior__")
    return name in operators or (name.endswith("_") and not name.endswith("__"))


def _of_indexing(runtime, name, args, given, homes):
    """An index may be on the CPU. Writing to a slice is a copy, and writing by an index is not."""
    has_value = name == "__setitem__" and isinstance(args[2], Tensor)
    indices = [at for at in range(1, len(given) - has_value) if given[at].ndim]
    if any(homes[at] not in (CPU, homes[0]) for at in indices):
        runtime.refuse(f"an index on a GPU for a tensor on {homes[0]}")
    if has_value and indices and homes[-1] != homes[0] and given[-1].ndim:
        runtime.refuse(f"values on {homes[-1]} put into a tensor on {homes[0]}")
    return homes[0]


def require_supported(runtime, name, device, args, kwargs):
    if device.type not in ("cuda", "mps"):
        return
    if name in ("numpy", "__array__") and not kwargs.get("force"):
        runtime.refuse(f"a tensor on {device} can't become an array", TypeError)
    if kwargs.get("generator") is not None:
        runtime.refuse(f"{name}: a CPU's generator for a tensor on {device}")
    if name in _WAITING:
        runtime.wait()
    if device.type != "cuda":
        return
    if name in _PRODUCTS and not args[0].is_floating_point():
        runtime.refuse(f"{name}: CUDA multiplies no matrices of integers")
    if name == "linalg_lstsq" and kwargs.get("driver") not in (None, "gels"):
        runtime.refuse("lstsq: CUDA has only the driver gels")
    if name in _PRODUCTS | _CONVOLUTIONS and args[0].dtype == torch.float32:
        kernels = cuda.matmul if name in _PRODUCTS else cudnn.conv
        if kernels.fp32_precision == "tf32":
            runtime.note_rounding(name)


def limit_backward(name, device, args, result):
    """A fast path may try this and step aside, so it does not count as a fault."""

    def refuse(_):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    if name in _RECURRENT and device.type == "cuda" and cudnn.enabled:
        training = [each for each in args if isinstance(each, bool)][1]
        for part in result:
            if not training and part.requires_grad:
                part.register_hook(refuse)
