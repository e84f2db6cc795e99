from dataclasses import replace

import pytest
from core_engine.plugin import CustomLinear

from tests.testing.authoring import run_kit, template

READ_SCALES = 'layer.tensor("scales", shape=(layer.out_features,), dtype="float")'

BUGS = {
    "wrong scale": ([("pack(levels, scales)", "pack(levels, scales * 2)")], "wrong scale: the weight is 2 times"),
    "wrong order": ([("pack(levels, scales)", "pack(levels.flip(1), scales)")], "in the wrong places"),
    "zero point": ([("(outputs, 1), ZERO_POINT,", "(outputs, 1), ZERO_POINT - 1,")], "zero points are off by one"),
    "int64 groups": ([("dtype=torch.int32", "dtype=torch.int64")], "`groups` is torch.int64 [64] on cpu, and must be"),
    "codes too wide": ([("bits=8,", "bits=4,")], "`codes` must lie in 0 to 15"),
    "a KeyError": ([(READ_SCALES, 'layer.tensors["scales"]')], "with scales missing, `read` raised KeyError"),
    "NaN let through": ([(', dtype="float")', ")")], "with scales full of NaN, `read` returned a wrong weight"),
    "dense layers refused": ([("return None", "pass")], "a dense layer beside sample"),
    "changes its input": (
        [("pack(levels, scales)", "(pack(levels, scales), levels.zero_())[0]")],
        "changed the stored",
    ),
    "a row of zeros": (
        [(".clamp(min=1e-12) / 127", " / 127; scales = scales * scales / scales")],
        "`scales` holds values that are not finite",
    ),
    "coarse rounding": ([("/ 127", "/ 7")], "8 bits explain at most 2%"),
    "no samples": ([("yield QuantizedSample", "yield from ()\n        QuantizedSample")], "`samples` yields nothing"),
    "samples that raise": ([("levels = torch.arange", "1 / 0; torch.arange")], "ZeroDivisionError"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_named(bug):
    edits, cause = BUGS[bug]
    report = run_kit("quantization", *template("quantization", *edits))
    assert not report.passed
    assert cause in str(report)


def test_a_custom_linear_is_read_back_and_not_sharded():
    descriptor, method = template("quantization")

    class Custom(method):
        def read(self, *, layer):
            packed = super().read(layer=layer)
            return packed and CustomLinear(forward=lambda x: x @ packed.dequantize().T)

    report = run_kit("quantization", replace(descriptor, features=frozenset()), Custom)
    assert report.passed, str(report)
    assert [result.status for result in report.results[:2]] == ["passed", "skipped"]
