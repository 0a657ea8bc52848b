"""The encoder and the head that ship with cirloc. `cirloc train-shipped` rebuilds them."""

from pathlib import Path

FOLDER = Path(__file__).with_name("weights")
ENCODER = "encoder.tflite"
WEIGHTS = "weights.npz"
"""The same network for Keras, from which a site's training starts."""
LATENTS = 8
