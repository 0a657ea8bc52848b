"""Turns the parts of a network into TFLite models."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray
from tensorflow.lite.tools import flatbuffer_utils
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from cirloc_shared.errors import CirlocError
from cirloc_shared.quiet import silenced
from cirloc_training.model import Model


def convert_encoder(model: Model, receiver: int, int8: bool) -> tuple[bytes, float, int]:
    """One receiver's encoder, and the scale and zero point of its latents."""

    def encode(x: dict[str, Any]) -> dict[str, Any]:
        return {"latents": model.network.encoders.of(receiver, x["features"])}

    shapes = {"features": model.windows.shape[1:]}
    content = _convert("the encoder", encode, shapes, model.windows if int8 else None)
    content = _nameless(content)
    scale, zero_point = Interpreter(model_content=content).get_output_details()[0]["quantization"]
    return content, float(scale) or 1.0, int(zero_point)


def convert_head(model: Model) -> bytes:
    receivers, latents = len(model.manifest.site.names), model.card.latents
    shapes: dict[str, tuple[int, ...]] = {"range_m": (receivers,), "heard": (receivers,)}
    if latents:
        shapes["latents"] = (receivers, latents)
    return _convert("the head", model.network.fuse, shapes, None)


def _nameless(content: bytes) -> bytes:
    """Keras numbers its layers as they are made, which must not change the encoder id."""
    model = flatbuffer_utils.convert_bytearray_to_object(content)
    for graph in model.subgraphs:
        for i, tensor in enumerate(graph.tensors):
            tensor.name = f"t{i}"
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _convert(
    name: str,
    function: Callable[[dict[str, Any]], dict[str, Any]],
    shapes: dict[str, tuple[int, ...]],
    windows: NDArray[np.float32] | None,
) -> bytes:
    """`windows` are the `features` that set the int8 scales; without them all stays float."""

    def examples() -> Iterator[dict[str, Any]]:
        yield {"features": windows}

    specs = [tf.TensorSpec((None, *shape), tf.float32, key) for key, shape in shapes.items()]

    def traced(body: Callable[..., Any]) -> Any:
        def part(*inputs: Any) -> Any:
            return body(*inputs)

        return tf.function(part, input_signature=specs, autograph=False).get_concrete_function()

    try:
        with silenced():
            live = traced(lambda *inputs: function(dict(zip(shapes, inputs, strict=True))))
            # The converter can abort the process on Keras 3's variables, so it gets constants.
            frozen = convert_variables_to_constants_v2(live)
            outputs = live.structured_outputs
            part = traced(lambda *inputs: tf.nest.pack_sequence_as(outputs, frozen(*inputs)))
            converter = tf.lite.TFLiteConverter.from_concrete_functions([part], tf.Module())
            if windows is not None:
                converter.optimizations = [tf.lite.Optimize.DEFAULT]
                converter.representative_dataset = examples
                converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
                converter.inference_output_type = tf.int8
            return bytes(converter.convert())
    except Exception as error:  # the converter has no one kind of exception
        missing = re.search(r"'tf\.(\w+)' op is neither", str(error))
        cause = (
            f"TFLite lacks the operation {missing[1]}"
            if missing
            else str(error).partition("\n")[0][:300]
        )
        raise CirlocError(f"{name} cannot be converted: {cause}") from error
