"""Runs a TFLite model on batches of any size."""

import itertools
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.errors import CirlocError
from cirloc_shared.quiet import silenced

if find_spec("ai_edge_litert"):  # an install has one of the two
    from ai_edge_litert.interpreter import Interpreter
else:
    from tflite_runtime.interpreter import Interpreter

BATCH_SIZES = (4, 32, 128)
"""Resizing an interpreter costs more than padding, so there is one for each of these sizes."""
_loads = itertools.count()  # LiteRT announces its kernels at a process's first


def output_scale(content: bytes) -> tuple[float, int]:
    """The scale and the zero point of a model's first output; 1 and 0 if it is not quantized."""
    scale, zero_point = Interpreter(model_content=content).get_output_details()[0]["quantization"]
    return float(scale) or 1.0, int(zero_point)


def fixed_width(content: bytes, name: str) -> int:
    """The length of the second axis of a model's input; 0 if the model leaves it open."""
    inputs = Interpreter(model_content=content).get_signature_runner().get_input_details()
    return max(0, int(inputs[name]["shape_signature"][1]))


class _Sized:
    def __init__(self, content: bytes, size: int, width: int) -> None:
        self.interpreter = Interpreter(model_content=content, num_threads=1)
        signature = self.interpreter.get_signature_runner()
        # Conversion may reorder tensors, so they are bound by their names in the signature.
        inputs, outputs = signature.get_input_details(), signature.get_output_details()
        del signature  # the interpreter refuses to resize while a runner refers to it
        for tensor in inputs.values():
            row = [width if length < 0 else length for length in tensor["shape_signature"][1:]]
            self.interpreter.resize_tensor_input(tensor["index"], [size, *row])
        self.interpreter.allocate_tensors()
        self.inputs = {name: self.interpreter.tensor(t["index"]) for name, t in inputs.items()}
        for view in self.inputs.values():
            view()[...] = 0
        self.interpreter.invoke()  # an output whose shape is computed has no memory until now
        self.outputs = {name: self.interpreter.tensor(t["index"]) for name, t in outputs.items()}


class Runner:
    """One model with one signature, whose tensors all have the batch as their first axis.

    `width` is the length of any other input axis that the model leaves open.
    """

    def __init__(self, content: bytes, name: str, width: int = 1) -> None:
        try:
            with silenced() if next(_loads) == 0 else nullcontext():
                self._sized = {size: _Sized(content, size, width) for size in BATCH_SIZES}
        except (ValueError, RuntimeError) as error:
            raise CirlocError(f"{name} does not load as a TFLite model: {error}") from error
        outputs = self._sized[BATCH_SIZES[0]].outputs.items()
        self._rows = {key: (view().shape[1:], view().dtype) for key, view in outputs}

    def __call__(self, **inputs: NDArray[Any]) -> dict[str, NDArray[Any]]:
        count = len(next(iter(inputs.values())))
        outputs = {key: np.empty((count, *row), kind) for key, (row, kind) in self._rows.items()}
        start = 0
        while start < count:
            left = count - start
            size = next((size for size in BATCH_SIZES if left <= 2 * size), BATCH_SIZES[-1])
            sized, taken = self._sized[size], min(size, left)
            for name, view in sized.inputs.items():
                view()[:taken] = inputs[name][start : start + taken]
            sized.interpreter.invoke()
            for name, view in sized.outputs.items():
                outputs[name][start : start + taken] = view()[:taken]
            start += taken
        return outputs
