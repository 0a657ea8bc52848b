"""Fixes with links, from least squares on ranges whose errors a test chooses."""

from dataclasses import replace

import numpy as np

from cirloc_shared import link_error
from cirloc_shared.columns import Fixes, LinkFits
from cirloc_shared.site import Receiver
from tests import outputs

ANGLES = np.arange(12) * np.pi / 6
RECEIVERS = np.column_stack(
    [20 + 30 * np.cos(ANGLES), 15 + 22 * np.sin(ANGLES), np.tile([3.0, 9.0], 6)]
)
SITE = replace(
    outputs.SITE, receivers=tuple(Receiver(str(i), tuple(at)) for i, at in enumerate(RECEIVERS))
)
MANIFEST = replace(outputs.MANIFEST, site=SITE, height_m=None)
USUAL_M, PRIOR_M = 1.3, 0.7


def range_errors(truth, sigma_m, seed=0, lasting_share=0.5, length_m=1.0):
    """[burst, receiver]. A share of the variance depends on the place alone, as echoes do."""
    random = np.random.default_rng(seed)
    waves, phases = random.normal(0, 1 / length_m, (2, 12, 8)), random.uniform(0, 7, (12, 8))
    by_place = np.cos(np.tensordot(truth[:, :2], waves, 1) + phases).sum(axis=2) / 2
    noise = random.normal(size=by_place.shape)
    return sigma_m * (lasting_share**0.5 * by_place + (1 - lasting_share) ** 0.5 * noise)


def fixes_from(truth, error_m, sigma_m, links=True):
    """One Gauss-Newton step from the truth, with a prior on z as a head has."""
    away = truth[:, None] - RECEIVERS
    slope = away / np.linalg.norm(away, axis=2, keepdims=True)
    centred = slope - slope.mean(axis=1, keepdims=True)
    covariance = np.linalg.inv(
        centred.transpose(0, 2, 1) @ centred / sigma_m**2 + np.diag([0, 0, PRIOR_M**-2])
    )
    pull = np.einsum("bsi,bs->bi", centred, error_m) / sigma_m**2
    pull[:, 2] += (USUAL_M - truth[:, 2]) / PRIOR_M**2
    move = np.einsum("bij,bj->bi", covariance, pull)
    residual = error_m - np.einsum("bsi,bi->bs", slope, move)
    residual -= residual.mean(axis=1, keepdims=True)
    radius = 2.45 * np.sqrt((covariance[:, 0, 0] + covariance[:, 1, 1]) / 2)
    scale = np.full(error_m.shape, sigma_m, np.float32)
    receiver = np.tile(np.arange(12, dtype=np.int16), (len(truth), 1))
    weight = np.float32(link_error.weight(np, residual, scale**2, scale**2))
    fits = LinkFits(receiver, np.float32(slope), np.float32(residual), scale, scale, weight)
    columns = map(np.float32, (truth + move, radius, 2 * np.sqrt(covariance[:, 2, 2])))
    refusal = np.zeros(len(truth), np.uint8)
    return Fixes(*columns, refusal, fits if links else LinkFits.none(len(truth)))


def roaming(tags, rate_hz, bursts, speed=1.2, seed=0):
    """The ids, times and true places of tags that take turns, and cross 40 x 30 m on curves."""
    index, time_s = np.arange(bursts) % tags, np.arange(bursts) / (tags * rate_hz)
    pace, phase = np.random.default_rng(seed).random((2, tags, 2))[:, index]
    half = np.array([20, 15])
    ground = half * (1 + np.sin(time_s[:, None] * speed * (0.6 + pace) / half + 7 * phase))
    return np.uint32(index + 1), time_s, np.column_stack([ground, np.full(bursts, USUAL_M)])
