"""Rebuilds the encoder and the head that ship with cirloc."""

from pathlib import Path

import numpy as np

from cirloc_deploy.splitting.conversion import convert_encoder, convert_head
from cirloc_shared.bundle import HEAD
from cirloc_shared.files import atomic
from cirloc_training.links import shipped
from cirloc_training.links.batches import Examples, encoder_examples
from cirloc_training.links.network.whole import LinkNetwork
from cirloc_training.links.observations import PreparedWindows
from cirloc_training.links.pretraining import pretrain, simulate_sites


def train_shipped(out: Path, sites: int, steps: int, seed: int, force: bool) -> None:
    """Write a folder such as `shipped.FOLDER`. After an interruption, the same call goes on."""
    examples, windows = simulate_sites(sites, seed)
    checkpoint = out.resolve().with_name(f"{out.name}.{sites}-{steps}-{seed}.resume.npz")
    network = pretrain(examples, windows, steps, seed, checkpoint)
    write_shipped(network, examples, windows, out, force)
    checkpoint.unlink()


def write_shipped(
    network: LinkNetwork, examples: Examples, windows: PreparedWindows, out: Path, force: bool
) -> None:
    encoder = convert_encoder(network.encoder, encoder_examples(examples, windows), int8=True)
    head = convert_head(network.head.outputs, network.head_shapes())
    with atomic(out, force, shipped.WEIGHTS) as draft:
        (draft / shipped.ENCODER).write_bytes(encoder)
        (draft / HEAD).write_bytes(head)
        np.savez(draft / shipped.WEIGHTS, **network.named_weights())
