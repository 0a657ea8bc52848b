"""Trains the network that ships with cirloc, on simulated plants alone."""

from pathlib import Path

import keras
import numpy as np
from tqdm import tqdm

from cirloc_central.locating.link_head import HEARD, MAX_SLOTS
from cirloc_training.fit import Cycle, Trainer, muon
from cirloc_training.links.batches import SIMULATED, Batch, Examples, Source
from cirloc_training.links.network.whole import LinkNetwork
from cirloc_training.links.observations import PreparedWindows
from cirloc_training.links.shipped import LATENTS
from cirloc_training.links.simulated import simulated_examples
from cirloc_training.simulator import random_plant

BURSTS_A_SITE = 400
BATCH = 128
LEARNING_RATE, WEIGHT_DECAY = 4e-3, 0.02
WIDTHS = (8, 12, MAX_SLOTS)
"""Each batch has one of these numbers of slots, so that few slots are empty."""


def simulate_sites(sites: int, seed: int) -> tuple[Examples, PreparedWindows]:
    seeds = tqdm(range(seed * sites, (seed + 1) * sites), "simulating", disable=None)
    return simulated_examples((random_plant(each, BURSTS_A_SITE) for each in seeds), MAX_SLOTS)


def pretrain(
    examples: Examples, windows: PreparedWindows, steps: int, seed: int, checkpoint: Path
) -> LinkNetwork:
    width = np.searchsorted(WIDTHS, examples.links[..., HEARD].sum(axis=1))
    shares = np.bincount(width, minlength=len(WIDTHS)) / len(examples)
    sources = [
        Source(examples[width == index].in_slots(slots), windows, SIMULATED)
        for index, slots in enumerate(WIDTHS)
    ]

    def batch(random: np.random.Generator) -> Batch:
        return sources[random.choice(len(WIDTHS), p=shares)].draw(BATCH, random)

    keras.utils.set_random_seed(seed)
    network = LinkNetwork(LATENTS)
    trainer = Trainer(network, muon(WEIGHT_DECAY, WEIGHT_DECAY), seed, xla=True)
    trainer.run(Cycle(steps, LEARNING_RATE, None, checkpoint), batch, "training")
    return network
