import functools

import pytest
import transformers
from packaging.version import Version

from tests.images.families import FAMILIES, build


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def get(name):
        if FAMILIES[name].model_type not in transformers.CONFIG_MAPPING:
            pytest.skip("this release of transformers lacks the architecture")
        try:
            return build(name, tmp_path_factory.mktemp(name.replace(":", "-")))
        except ImportError as error:
            if "torchvision" not in str(error).lower() or Version(transformers.__version__) >= Version("5.27"):
                raise
            pytest.skip("in this release of transformers, the family's processor needs torchvision")

    return get
