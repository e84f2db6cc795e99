import functools

import pytest
from transformers import CONFIG_MAPPING

from tests.images.families import FAMILIES, build


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def get(name):
        if FAMILIES[name].model_type not in CONFIG_MAPPING:
            pytest.skip("this release of transformers lacks the architecture")
        return build(name, tmp_path_factory.mktemp(name.replace(":", "-")))

    return get
