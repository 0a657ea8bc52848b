"""Turns the parts of a network into TFLite models."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.lite.tools import flatbuffer_utils
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from cirloc_shared.errors import CirlocError
from cirloc_shared.first_path import Floats
from cirloc_shared.quiet import silenced

Part = Callable[[dict[str, Any]], dict[str, Any]]
Shapes = Mapping[str, tuple[int | None, ...]]


def convert_encoder(encode: Callable[..., Any], examples: dict[str, Floats], int8: bool) -> bytes:
    """`encode` gives the latents of inputs such as `examples`, which set the int8 scales."""
    shapes = {name: values.shape[1:] for name, values in examples.items()}
    scaled_by = examples if int8 else None
    return _nameless(_convert("the encoder", lambda x: {"latents": encode(**x)}, shapes, scaled_by))


def convert_head(fuse: Part, shapes: Shapes) -> bytes:
    """`shapes` are those of its inputs, without the batch."""
    return _nameless(_convert("the head", fuse, shapes, None))


def _nameless(content: bytes) -> bytes:
    """Keras numbers its layers as they are made, which must not change the encoder id."""
    model = flatbuffer_utils.convert_bytearray_to_object(content)
    for graph in model.subgraphs:
        for i, tensor in enumerate(graph.tensors):
            tensor.name = f"t{i}"
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _convert(
    name: str, function: Part, shapes: Shapes, examples: dict[str, Floats] | None
) -> bytes:
    """Without `examples`, all stays float."""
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
            if examples is not None:
                converter.optimizations = [tf.lite.Optimize.DEFAULT]
                converter.representative_dataset = lambda: [examples]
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
