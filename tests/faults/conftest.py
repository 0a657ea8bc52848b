import pytest

from cirloc_deploy.rehearsal import replay
from tests.support import succeed


@pytest.fixture(scope="session")
def other_bundle(model):
    """The same model with other encoders, whose latents are not even of the same type."""
    path = model.with_name("float-bundle")
    succeed("split-model", model, "--out", path, "--quantize", "none")
    return path


@pytest.fixture(autouse=True)
def _fewer_datagrams(request, monkeypatch):
    """At an FPGA's own pace, eight agents take more than a core. The soak keeps that pace."""
    if request.node.get_closest_marker("faults"):
        monkeypatch.setattr(replay.Fpgas, "heartbeat_s", 0.03)
        monkeypatch.setattr(replay, "LEAST_GAP_S", 0.03)
