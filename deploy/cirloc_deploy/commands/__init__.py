"""One module per `cirloc` subcommand, each with a `command`.

They import their work inside the function, so that `--help` loads neither numpy nor TensorFlow.
"""
