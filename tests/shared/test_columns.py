import numpy as np
import pytest

from cirloc_shared.columns import Bursts

RECEIVERS = 40


def random_dense(rng, share, latents):
    heard = rng.random((rng.integers(0, 30), RECEIVERS)) < share
    t_cir = rng.integers(1, 2**60, heard.shape) * heard
    values = (rng.integers(1, 127, (*heard.shape, latents)) * heard[..., None]).astype(np.int8)
    return rng.integers(0, 9, len(heard)).astype(np.uint32), t_cir, values, heard


@pytest.mark.parametrize("seed", range(20))
def test_sparse_bursts_of_unlike_widths_keep_every_link(seed):
    rng = np.random.default_rng(seed)
    dense = [random_dense(rng, share, seed % 3) for share in (0.1, 0.0, 0.5)]
    bursts = Bursts.concatenate([Bursts.from_dense(*part) for part in dense])
    tag, t_cir, latents, heard = map(np.concatenate, zip(*dense, strict=True))
    assert bursts.heard.shape[1] == heard.sum(axis=1).max(initial=1)
    for column in (bursts.receiver, bursts.t_cir, bursts.latents):
        assert not column[~bursts.heard].any()
    back = bursts.dense(RECEIVERS)
    for got, wanted in [(back.tag, tag), (back.t_cir, t_cir), (back.latents, latents)]:
        np.testing.assert_array_equal(got, wanted)
    heard[:, 7] = False
    assert (bursts.without(bursts.receiver == 7).dense(RECEIVERS).heard == heard).all()
