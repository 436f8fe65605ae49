import numpy as np
import pytest

import opreg


@pytest.fixture
def registry():
    """A registry of the test's own, so that what it registers or configures goes with it."""
    return opreg.Registry()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def configure(registry, tmp_path):
    """Lays YAML over the test's registry."""

    def load(text, name="user.yaml"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        registry.load_config(path)

    return load
