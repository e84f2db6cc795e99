from core_engine.testing import assert_conforms


def test_the_built_in_loader_conforms():
    assert_conforms("loader", "hf")
