"""One small simulated site, trained and split once for the whole run."""

import pytest

from cirloc_deploy.rehearsal.processes import LocalSite
from cirloc_training.simulator import simulate
from tests.support import HOLDOUT, SCENE, succeed

pytest_plugins = ["tests.browser"]


@pytest.fixture(scope="session")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("site") / "recording.h5"
    simulate(SCENE, path, 0)
    return path


@pytest.fixture(scope="session")
def model(recording):
    path = recording.with_name("model")
    succeed("cirloc", "train", recording, "--out", path, "--holdout", HOLDOUT, "--steps", 400)
    return path


@pytest.fixture(scope="session")
def bundle(model):
    path = model.with_name("bundle")
    succeed("split-model", model, "--out", path)
    return path


@pytest.fixture
def local(bundle, tmp_path):
    """A `LocalSite` with nothing started yet. None of its processes may print a traceback."""
    with LocalSite(bundle, tmp_path) as site:
        yield site
    for log in tmp_path.glob("*.log"):
        assert "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture(autouse=True)
def _own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
