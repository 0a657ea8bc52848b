import pytest

from tests.support import succeed


@pytest.fixture(scope="session")
def other_bundle(model):
    """The same model with other encoders, whose latents are not even of the same type."""
    path = model.with_name("float-bundle")
    succeed("split-model", model, "--out", path, "--quantize", "none")
    return path
