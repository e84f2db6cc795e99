from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.floors import suite
from tests.floors.environment import floors_of, from_source


def test_a_plugin_may_leave_a_floor_to_the_core():
    assert floors_of(["Foo_Bar>=1.2,<3", "foo-bar", "core-engine>=0.1"]) == {"foo-bar": "1.2"}


@pytest.mark.parametrize("lines", [["foo"], ["foo>1"], ["foo>=1", "foo>=2"]])
def test_a_floor_that_could_not_be_tried_is_refused(lines):
    with pytest.raises(ValueError, match="foo"):
        floors_of(lines)


@pytest.mark.slow
def test_the_lowest_torch_and_build_tools_give_a_working_engine():
    with TemporaryDirectory(prefix="floors") as folder:  # pytest would keep its gigabytes for three runs
        python, pins = from_source(Path(folder))
        writing = ["tests/quantization/test_libraries.py", "-m", "slow or not slow"]
        assert suite.run(python, pins, writing) == 0
