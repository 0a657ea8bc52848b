"""The default model's network. Only these modules of `links` need TensorFlow to load."""
