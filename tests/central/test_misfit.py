from dataclasses import replace

import numpy as np
import pytest

from cirloc_central.locating.misfit import Misfit
from cirloc_shared.bundle import Bundle
from cirloc_training.locate import Chain
from cirloc_training.simulator import Obstacle, Simulator
from tests.support import SCENE


@pytest.mark.parametrize("moved", [False, True])
def test_a_moved_rack_raises_an_area_alarm(bundle, moved):
    rack = Obstacle(((23, 7, 0), (24, 16, 6)))
    scene = replace(SCENE, obstacles=(rack, *SCENE.boxes[1:])) if moved else SCENE
    chain = Chain(Bundle.read(bundle))
    misfit = Misfit(chain.manifest)
    for measurements, _ in Simulator(scene, 9).chunks():
        fixes = chain(measurements)
        misfit.observe(np.ones(fixes.located.sum(), np.uint32), fixes[fixes.located])
        misfit.update()
    assert bool(list(misfit.alarms())) == moved
