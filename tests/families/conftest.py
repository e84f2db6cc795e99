import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import CONFIG_MAPPING, PreTrainedTokenizerFast

from tests.zoo.checkpoints import VOCAB, build


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """From a case of the zoo to its folder, which tests must leave as it is, and to transformers' model of it."""
    made = {}

    def get(case):
        if case.partition(":")[0] not in CONFIG_MAPPING:
            pytest.skip("this release of transformers lacks the architecture")
        if case not in made:
            folder = tmp_path_factory.mktemp(case.replace(":", "-"))
            made[case] = folder, build(case, folder)
            words = Tokenizer(WordLevel({f"t{token}": token for token in range(VOCAB)}, unk_token="t0"))
            PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        return made[case]

    return get
