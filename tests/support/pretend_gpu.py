"""A GPU for machines that have none: the CPU does the arithmetic, and CUDA's rules are enforced.

The device is a set of storages, so a view lies where its base does. Each call into PyTorch is
checked against `RULES`, and its results join the set if its operands are in it. This shows where
tensors lie. It says nothing about CUDA's rounding, random numbers, memory or speed.
"""

import sys
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

DEVICES = {True: torch.device("cuda", 0), False: torch.device("cpu")}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
FOLLOW_FIRST = INDEXING | {"copy_", "expand_as", "reshape_as", "view_as", "tensor_split"}
FOLLOW_FIRST |= {"_pack_padded_sequence", "_has_compatible_shallow_copy_type"}
NO_SCALARS = {"stack", "equal", "index_select", "gather", "embedding"}
PRODUCTS = {"__matmul__", "matmul", "mm", "bmm", "mv", "dot", "addmm", "linear"}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


class DeviceFault(RuntimeError):
    """CUDA would have refused this."""


@dataclass
class Operation:
    name: str
    args: tuple
    kwargs: dict
    operands: list
    there: list
    """For each operand, whether it is on the device."""

    @property
    def on_host(self):
        return [t for t, there in zip(self.operands, self.there, strict=True) if not there]


def mixes_devices(op):
    """Only a tensor with no axes may come from the host, and only to be read."""
    if op.name in FOLLOW_FIRST or not op.on_host:
        return False
    writes = op.name.removeprefix("__i") in (
        "add__",
        "sub__",
        "mul__",
        "truediv__",
        "and__",
        "or__",
    )
    writes |= op.name.endswith("_") and not op.name.endswith("__")
    written = tensors_in([op.args[0] if writes else None, op.kwargs.get("out")])
    return any(t.ndim or op.name in NO_SCALARS or any(t is w for w in written) for t in op.on_host)


def indexes_the_host_from_the_device(op):
    if op.name not in INDEXING or op.there[0]:
        return False
    return any(i.ndim and not any(i is t for t in op.on_host) for i in tensors_in(op.args[1]))


def scatters_across_devices(op):
    """A slice takes values from anywhere, as `copy_` does. A list of places does not."""
    if op.name not in INDEXING - {"__getitem__"} or not isinstance(op.args[2], Tensor):
        return False
    index = op.args[1] if isinstance(op.args[1], tuple) else (op.args[1],)
    listed = any(isinstance(i, list) or getattr(i, "ndim", 0) for i in index)
    return listed and op.args[2].ndim and op.there[0] != op.there[-1]


def hands_device_memory_to_numpy(op):
    return op.name in ("numpy", "__array__") and not op.kwargs.get("force")


def draws_with_a_generator_of_the_host(op):
    return op.kwargs.get("generator") is not None


def multiplies_integer_matrices(op):
    return op.name in PRODUCTS and not (
        op.operands[0].is_floating_point() or op.operands[0].is_complex()
    )


def packs_by_lengths_on_the_device(op):
    return op.name == "_pack_padded_sequence" and op.there[1]


def runs_cudnn_under_vmap(op):
    return op.name in RECURRENT and any(map(is_functorch_wrapped_tensor, op.operands))


RULES = [
    mixes_devices,
    indexes_the_host_from_the_device,
    scatters_across_devices,
    hands_device_memory_to_numpy,
    draws_with_a_generator_of_the_host,
    multiplies_integer_matrices,
    packs_by_lengths_on_the_device,
    runs_cudnn_under_vmap,
]


class PretendGPU(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.faults = []
        """Kept as well as raised, since a run survives a failure by dropping the client."""
        self.operations, self.copies = 0, Counter()
        self._memory, self._backward_there = WeakSet(), False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self._read(function, args[0])
        if name == "__set__":
            return self._assign(function, *args)
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, args[0], args[1:], kwargs)
        if name in ("backward", "grad"):
            return self._differentiate(function, args, kwargs)
        operands = tensors_in(args[0] if name == "__deepcopy__" else [args, kwargs])
        op = Operation(name, args, kwargs, operands, [*map(self._holds, operands)])
        if kwargs.get("device") is not None:
            return self._create(function, op)
        if not any(op.there) or (name in ("tensor", "as_tensor") and args[0] is not operands[0]):
            return function(*args, **kwargs)
        return self._compute(function, op)

    def _compute(self, function, op):
        self.operations += 1
        for rule in RULES:
            if rule(op):
                self._refuse(rule.__name__, op.name)
        result = function(*op.args, **op.kwargs)
        if op.name == "numpy":
            self.copies["down"] += 1
            return result.copy()
        if op.name in ("item", "tolist", "__bool__", "__float__", "__int__"):
            self.copies["down"] += 1
        if op.name in RECURRENT and not op.args[6] and result[0].requires_grad:
            result[0].register_hook(lambda _: self._refuse("differentiates_cudnn_in_eval", op.name))
        if op.name not in FOLLOW_FIRST or op.there[0]:
            self._keep(result[0] if op.name == "_pack_padded_sequence" else result)
        return result

    def _create(self, function, op):
        there = _is_cuda(op.kwargs["device"])
        if there and draws_with_a_generator_of_the_host(op):
            self._refuse(draws_with_a_generator_of_the_host.__name__, op.name)
        result = function(*op.args, **op.kwargs | ({"device": "cpu"} if there else {}))
        if op.name in ("tensor", "as_tensor", "asarray"):
            return self._placed(result, there)
        return self._keep(result) if there else result

    def _move(self, name, tensor, args, kwargs):
        there, dtype = self._holds(tensor), None
        if name in ("cpu", "cuda"):
            return self._placed(tensor, name == "cuda")
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Tensor):
                there, dtype = self._holds(argument), argument.dtype
            elif isinstance(argument, str | torch.device):
                there = _is_cuda(argument)
            elif isinstance(argument, torch.dtype):
                dtype = argument
        options = {key: kwargs[key] for key in ("copy", "memory_format") if key in kwargs}
        result = self._placed(tensor, there).to(dtype or tensor.dtype, **options)
        return self._keep(result) if there else result

    def _placed(self, tensor, there):
        if self._holds(tensor) == there:
            return tensor
        self.copies["up" if there else "down"] += 1
        return self._keep(tensor.clone()) if there else tensor.clone()

    def _read(self, getter, tensor):
        if tensor.is_meta:  # as Transformers builds a model before it loads the weights
            return getter(tensor)
        there = self._holds(tensor)
        answers = {"device": DEVICES[there], "is_cuda": there, "is_cpu": not there}
        if (name := getattr(getter.__self__, "__name__", None)) in answers:
            return answers[name]
        return self._keep(getter(tensor)) if there else getter(tensor)

    def _assign(self, setter, tensor, value):
        is_gradient = setter.__self__.__name__ == "grad" and value is not None
        if is_gradient and self._holds(value) != self._holds(tensor):
            self._refuse("assigns_a_gradient_from_elsewhere", "grad")
        return setter(tensor, value)

    def _differentiate(self, function, args, kwargs):
        self._backward_there = self._holds(tensors_in(args)[0])
        gradients = function(*args, **kwargs)
        if gradients is not None:
            pairs = zip(gradients, tensors_in(args[1]), strict=True)
            self._keep([gradient for gradient, of in pairs if self._holds(of)])
        return gradients

    def watching(self, backward):
        """PyTorch leaves the mode while it differentiates, so a custom `backward` enters anew."""

        def watched(context, *gradients):
            if self._backward_there:
                self._keep(gradients)
            with self:
                return backward(context, *gradients)

        return watched

    def _holds(self, tensor):
        return _storage(tensor) in self._memory

    def _keep(self, result):
        self._memory.update(map(_storage, tensors_in(result)))
        return result

    def _refuse(self, rule, name):
        frames = [f for f in traceback.extract_stack() if "/torch/" not in f.filename]
        callers = [f"{f.filename}:{f.lineno}" for f in frames if f.filename != __file__][:-4:-1]
        self.faults.append(f"{name} {rule.replace('_', ' ')}, at {' from '.join(callers)}")
        raise DeviceFault(self.faults[-1])


@contextmanager
def pretend_gpu():
    gpu, autocast = PretendGPU(), torch.autocast

    def is_available():  # PyTorch itself would go on to load a driver
        return sys._getframe(1).f_globals["__name__"].startswith("fedlab.")

    replacements = [
        (torch.cuda, "is_available", is_available),
        (torch.cuda, "current_device", lambda: 0),
        (torch.backends.cudnn, "is_acceptable", lambda tensor: False),
        (torch, "autocast", lambda device_type, *args, **kwargs: autocast("cpu", *args, **kwargs)),
        (BackwardCFunction, "apply", gpu.watching(BackwardCFunction.apply)),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        yield stack.enter_context(gpu)


def tensors_in(tree):
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, dict):
        tree = [*tree.values()]
    if isinstance(tree, list | tuple):
        return [tensor for branch in tree for tensor in tensors_in(branch)]
    return []


def _storage(tensor):
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    return tensor.untyped_storage()


def _is_cuda(device):
    return torch.device(device).type == "cuda"
