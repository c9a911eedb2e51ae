"""Pretend GPUs, which let a CPU run our CUDA code with real values and CUDA's rules about devices.

In a test:

    with fake_cuda(count=2, memory=2**30) as gpus:
        ...
    assert gpus.faults == []

For a whole command or script:

    python tests/fake_cuda.py --gpus 2 lm_eval --model uspace-hf --tasks uspace_demo
    python tests/fake_cuda.py benchmarks/gpu.py --shape small

Every tensor is really on the CPU. One that "is" on a GPU has a label, such as cuda:1, on its
storage, so its views share the label. A torch function mode sees every call to torch. It answers
questions about devices from the labels, labels the results, and raises where CUDA would. It also
counts the memory in use, and each call at which the host would wait for a GPU.

This shows nothing of CUDA's rounding, kernels or speed. Backward passes run unchecked.
"""

import argparse
import os
import runpy
import sys
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device

CPU = torch.device("cpu")
GPU_NAME = "Pretend GPU"
DEFAULT_MEMORY = 2**33
TORCH_FOLDER = str(Path(torch.__file__).parent) + os.sep

# Calls that give the host a value, or whose result's shape depends on one.
READS_VALUES = {
    "__bool__", "__float__", "__index__", "__int__", "__contains__", "item", "tolist", "is_nonzero",
    "allclose", "equal", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive",
    "bincount",
}  # fmt: skip
# Calls that take no values from their other tensors, which may therefore be on any device.
MIXES_DEVICES = {
    "expand_as", "reshape_as", "view_as", "is_same_size", "result_type", "__set__", "__deepcopy__",
    "_has_compatible_shallow_copy_type",
}  # fmt: skip
# CUDA has these only for floating-point tensors.
MATRIX_PRODUCTS = {"__matmul__", "matmul", "mm", "bmm", "einsum", "linear"}
# Calls that make a tensor from data that may lie elsewhere.
FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


class FakeGpus(TorchFunctionMode):
    """The state of the pretend GPUs, and the torch function mode that enforces their rules.

    Attributes:
        faults: Each broken rule, with its place in the code. It is also raised, but the product's
            self-tests swallow exceptions, so a test must check that this list is empty.
        waits: How often the host waited for a GPU, by place in the code.
        operations: How many calls ran on each GPU, by its index.
        used: The bytes in use on each GPU.
        peak: The most bytes that were in use on each GPU.
        memory: The bytes that each GPU has.
        memory_fraction: The share of `memory` that may be used.
        memory_errors: How often memory ran out.
    """

    def __init__(self, count, memory):
        super().__init__()
        self.count = count
        self.memory = memory
        self.memory_fraction = 1.0
        self.memory_errors = 0
        self.current_index = 0
        self.faults = []
        self.waits = Counter()
        self.operations = Counter()
        self.used = Counter()
        self.peak = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        """Run one call to torch. The mode is off meanwhile, so tensors show their real device."""
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return self._read_attribute(func, args[0])
        if func is torch.device or name == "_parse_to":
            return self._build_device(func, args, kwargs)
        if name in ("to", "type_as", "cpu", "cuda"):
            return self._move(args[0], **_move_arguments(name, args[1:], kwargs))
        if name == "pin_memory":
            if _device_of(args[0]) != CPU:
                self._fail("only CPU tensors can be pinned")
            return args[0].clone()
        if func is torch.autograd.grad:
            return self._gradients(args, kwargs)
        return self._compute(func, name, args, kwargs)

    def resolve(self, device):
        """Return a `torch.device`, with its index if it is a GPU. An integer names a GPU."""
        device = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
        if device.type != "cuda":
            return CPU if device.type == "cpu" else device
        index = self.current_index if device.index is None else device.index
        if index >= self.count:
            self._fail("CUDA error: invalid device ordinal")
        return torch.device("cuda", index)

    def _read_attribute(self, getter, tensor):
        attribute = getattr(getter.__self__, "__name__", "")
        if attribute == "device":
            return _device_of(tensor)
        if attribute in ("is_cpu", "is_cuda"):
            return _device_of(tensor).type == attribute.removeprefix("is_")
        return getter(tensor)

    def _build_device(self, func, args, kwargs):
        """Run `torch.device(...)` or its kin. A CPU build of torch refuses a bare GPU index."""
        if args and type(args[0]) is int:
            args = (self.resolve(args[0]), *args[1:])
        return func(*args, **kwargs)

    def _move(self, tensor, device=None, dtype=None, non_blocking=False, copy=False, **options):
        source = _device_of(tensor)
        target = source if device is None else self.resolve(device)
        if "meta" in (source.type, target.type):
            return tensor.to("meta" if target.type == "meta" else CPU, dtype)
        if source.type != target.type and not non_blocking:
            self._wait()
        moved = tensor.to(CPU, dtype, copy=copy or source != target, **options)
        return self._place(moved, target)

    def _gradients(self, args, kwargs):
        """Run `torch.autograd.grad`, and put each gradient on the device of its input."""
        outputs, inputs = _tensors_in(args[0]), _tensors_in(args[1])
        for pair in zip(outputs, _tensors_in(kwargs.get("grad_outputs")), strict=False):
            self._common_device("grad", pair)
        gradients = []
        for gradient, tensor in zip(torch.autograd.grad(*args, **kwargs), inputs, strict=True):
            if gradient is not None:
                gradient = self._place(gradient.clone(), _device_of(tensor))
            gradients.append(gradient)
        return tuple(gradients)

    def _compute(self, func, name, args, kwargs):
        """Check an ordinary call, run it on the CPU, and label its result."""
        inputs = _tensors_in([args, kwargs])
        source = self._device_of_call(name, args, inputs)
        if source.type == "cuda":
            self.operations[source.index] += 1
            self._check_gpu_call(func, name, inputs)
            if name == "bmm" and "out_dtype" in kwargs:  # Only CUDA has this argument.
                if args[0].dtype != args[1].dtype:
                    self._fail("bmm expects both inputs to have the same dtype")
                out_dtype = kwargs.pop("out_dtype")
                args = [tensor.to(out_dtype) for tensor in args]

        requested = kwargs.get("device")
        if requested is None and func in default_device._device_constructors():
            requested = default_device.CURRENT_DEVICE  # Set by `with torch.device(...)`.
        target = source if requested is None else self.resolve(requested)
        if target.type == "cuda":
            if requested is not None:
                kwargs["device"] = CPU
            if kwargs.get("generator") is not None:
                self._fail("Expected a 'cuda' device type for generator but found 'cpu'")

        result = func(*args, **kwargs)
        if name in FROM_DATA and (source != target or name == "new_tensor"):
            result = result.clone()  # It may share its storage with the data.
            if "cuda" in (source.type, target.type):
                self._wait()
        return self._place(result, target)

    def _device_of_call(self, name, args, inputs):
        """Return the device that a call runs on, and fail if its tensors may not be mixed."""
        if not inputs:
            return CPU
        first_device = _device_of(inputs[0])
        if name in ("__getitem__", "__setitem__"):
            self._check_indexing(*args)
        elif name == "copy_":
            if first_device.type != _device_of(inputs[-1]).type:
                self._wait()
        elif name not in MIXES_DEVICES:
            return self._common_device(name, inputs)
        return first_device

    def _common_device(self, name, tensors):
        devices = set()
        for tensor in tensors:
            device = _device_of(tensor)
            is_cpu_scalar = device == CPU and tensor.ndim == 0  # It goes with any device.
            if not is_cpu_scalar and device.type != "meta":
                devices.add(device)
        if len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            self._fail(f"Expected all tensors to be on the same device, but {name} got {names}")
        return devices.pop() if devices else CPU

    def _check_indexing(self, tensor, index, value=None):
        """Apply CUDA's rules to `tensor[index]`, or to `tensor[index] = value`."""
        device = _device_of(tensor)
        parts = index if isinstance(index, tuple) else (index,)
        arrays = [part for part in parts if isinstance(part, list) or getattr(part, "ndim", 0)]
        for array in arrays:
            array_device = _device_of(array) if isinstance(array, Tensor) else CPU
            if array_device not in (CPU, device):
                self._fail(f"indices should be on the CPU or on {device}, not on {array_device}")
            # The host waits while an index is copied, and to learn how much a mask selects.
            if device.type == "cuda" and (array_device == CPU or array.dtype == torch.bool):
                self._wait()
        if isinstance(value, Tensor) and _device_of(value) != device:
            if arrays:  # Only assignment to a slice copies between devices.
                self._common_device("index_put_", [tensor, value])
            if _device_of(value).type != device.type:
                self._wait()

    def _check_gpu_call(self, func, name, inputs):
        if name in READS_VALUES:
            self._wait()
        elif name in ("numpy", "__array__"):
            self._fail("can't convert a cuda tensor to numpy. Use Tensor.cpu() first", TypeError)
        elif name in MATRIX_PRODUCTS and not inputs[0].is_floating_point():
            self._fail(f"{name} on CUDA is not implemented for {inputs[0].dtype}")
        elif getattr(func, "_qualified_op_name", "").startswith("mkldnn::"):
            self._fail(f"{name} has no CUDA kernel")

    def _place(self, result, device):
        """Label the new storages in a result, and count their bytes until they are freed."""
        if device.type != "cuda":
            return result
        for tensor in _tensors_in(result):
            if _device_of(tensor) != CPU:
                continue
            storage = tensor.untyped_storage()
            size = storage.nbytes()
            if self.used[device.index] + size > self.memory * self.memory_fraction:
                self.memory_errors += 1
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
            storage.pretend_device = device
            self.used[device.index] += size
            self.peak[device.index] = max(self.peak[device.index], self.used[device.index])
            weakref.finalize(storage, self.used.subtract, {device.index: size})
        return result

    def _wait(self):
        self.waits[_calling_line()] += 1

    def _fail(self, message, error_class=RuntimeError):
        self.faults.append(f"{message}, at {_calling_line()}")
        raise error_class(message)


def _device_of(tensor):
    """Return a tensor's pretend device. Call it only while the mode is off."""
    if tensor.is_meta or tensor.is_mkldnn:  # These have no storage to label.
        return tensor.device
    return getattr(tensor.untyped_storage(), "pretend_device", CPU)


def _tensors_in(value):
    """Return the tensors in a value, looking into lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    tensors = []
    if isinstance(value, (list, tuple)):
        for part in value:
            tensors += _tensors_in(part)
    return tensors


def _move_arguments(method, args, kwargs):
    """Turn the arguments of `to`, `type_as`, `cpu` or `cuda` into the keywords of `to`."""
    keywords = {"device": method} if method in ("cpu", "cuda") else {}
    flags = iter(("non_blocking", "copy"))
    for value in args:
        if isinstance(value, Tensor):
            keywords.update(device=_device_of(value), dtype=value.dtype)
        elif isinstance(value, torch.dtype):
            keywords["dtype"] = value
        elif isinstance(value, bool):
            keywords[next(flags)] = value
        elif value is not None:
            keywords["device"] = value
    return keywords | kwargs


def _calling_line():
    """Return "folder/file.py:line" for the nearest caller outside torch and this file."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((__file__, TORCH_FOLDER)):
        frame = frame.f_back
    path = Path(frame.f_code.co_filename)
    return f"{path.parent.name}/{path.name}:{frame.f_lineno}"


def _stand_ins(gpus):
    """Return the functions to put into `torch.cuda`, and those for `torch.accelerator`."""

    def index_of(device):
        with torch._C.DisableTorchFunction():
            return gpus.resolve("cuda" if device is None else device).index

    def do_nothing(*_args, **_kwargs):
        pass

    def used_bytes(device=None):
        return gpus.used[index_of(device)]

    def peak_bytes(device=None):
        return gpus.peak[index_of(device)]

    def free_and_total_bytes(device=None):
        return gpus.memory - used_bytes(device), gpus.memory

    def reset_peak(device=None):
        gpus.peak[index_of(device)] = used_bytes(device)

    def set_device(device):
        gpus.current_index = index_of(device)

    def set_memory_fraction(fraction, device=None):
        gpus.memory_fraction = fraction

    def properties(device=None):
        return SimpleNamespace(name=GPU_NAME, total_memory=gpus.memory, major=9, minor=0)

    in_both = {
        "is_available": lambda: gpus.count > 0,
        "device_count": lambda: gpus.count,
        "synchronize": lambda device=None: gpus._wait(),
        "empty_cache": do_nothing,
        "memory_allocated": used_bytes,
        "memory_reserved": used_bytes,
        "max_memory_allocated": peak_bytes,
        "max_memory_reserved": peak_bytes,
        "reset_peak_memory_stats": reset_peak,
    }
    in_cuda = {
        "current_device": lambda: gpus.current_index,
        "set_device": set_device,
        "device": nullcontext,
        "mem_get_info": free_and_total_bytes,
        "set_per_process_memory_fraction": set_memory_fraction,
        "get_device_name": lambda device=None: GPU_NAME,
        "get_device_capability": lambda device=None: (9, 0),
        "get_device_properties": properties,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        # The CPU's random numbers are used.
        "get_rng_state": do_nothing,
        "set_rng_state": do_nothing,
    }
    in_accelerator = {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "current_device_index": lambda: gpus.current_index,
        "get_memory_info": free_and_total_bytes,
    }
    return in_both | in_cuda, in_both | in_accelerator


def _forget_detected_devices():
    """Clear what accelerate and transformers have cached about this machine's devices."""
    from accelerate.state import AcceleratorState
    from transformers.utils import import_utils

    AcceleratorState._reset_state(reset_partial_state=True)
    if hasattr(import_utils.is_torch_cuda_available, "cache_clear"):
        import_utils.is_torch_cuda_available.cache_clear()


@contextmanager
def fake_cuda(count=1, memory=DEFAULT_MEMORY):
    """Pretend that the machine has `count` GPUs of `memory` bytes each, and yield `FakeGpus`."""
    # These ask about CUDA when they are first imported, and must get the true answer.
    for module in ("torch._dynamo", "transformers.modeling_utils"):
        import_module(module)
    gpus = FakeGpus(count, memory)
    in_cuda, in_accelerator = _stand_ins(gpus)
    patches = [
        mock.patch.multiple(torch.cuda, create=True, **in_cuda),
        mock.patch.multiple(torch.accelerator, create=True, **in_accelerator),
        # The mode holds for one thread, and transformers would load weights in other threads.
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        # The warm-up assumes a GPU of more than a gigabyte.
        mock.patch("transformers.modeling_utils.caching_allocator_warmup"),
    ]
    with ExitStack() as stack:
        _forget_detected_devices()
        stack.callback(_forget_detected_devices)
        for patch in patches:
            stack.enter_context(patch)
        with gpus:
            yield gpus


def main():
    """Run a command on pretend GPUs. Exit with 1 if it broke a rule, even one that it caught."""
    parser = argparse.ArgumentParser(description="Run a command on pretend GPUs.")
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--memory", type=int, default=DEFAULT_MEMORY, help="bytes of each GPU")
    parser.add_argument("program", help="lm_eval, uspace, or the path of a Python script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    sys.argv = [args.program, *args.arguments]
    modules = {"lm_eval": "lm_eval", "uspace": "lm_eval_uspace.cli"}
    exit_status = 0
    with fake_cuda(args.gpus, args.memory) as gpus:
        try:
            if args.program in modules:
                runpy.run_module(modules[args.program], run_name="__main__")
            else:
                runpy.run_path(args.program, run_name="__main__")
        except SystemExit as stop:
            exit_status = stop.code
    print(f"Pretend GPUs ran {gpus.operations.total()} operations.", file=sys.stderr)
    for fault in gpus.faults:
        print(f"Device fault: {fault}", file=sys.stderr)
    return 1 if gpus.faults else exit_status


if __name__ == "__main__":
    sys.exit(main())
