import pytest

from tests.families.conftest import checkpoint  # noqa: F401
from tests.speculation.prediction import with_prediction_layer


@pytest.fixture(scope="session")
def predicting(checkpoint, tmp_path_factory):  # noqa: F811
    """From a case of the zoo to a folder that also has a layer for multi-token prediction, and its PyTorch version."""
    made = {}

    def get(case):
        if case not in made:
            folder = tmp_path_factory.mktemp("mtp") / case
            made[case] = folder, with_prediction_layer(*checkpoint(case), folder)
        return made[case]

    return get


@pytest.fixture
def no_weight_is_read(monkeypatch):
    monkeypatch.setattr("core_engine.model.checkpoint.Checkpoint.read", lambda *_: pytest.fail("a weight was read"))
