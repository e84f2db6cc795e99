"""What only several emulated processors can show. `scripts/test-arm` names this file; pytest does not find it."""

import pytest
import torch
from core_engine_builtin.cpu.isa import LIMIT_VARIABLE, NAMES

from tests.arm.emulation import PROCESSORS, module_attribute
from tests.cpu import test_linear, test_packed_forms
from tests.cpu.backends import kernels, output, relative_error, threads

FORMS = {name: make for name, make in test_linear.FORMS.items() if "bits" in name} | {
    name: lambda *shape, name=name: test_packed_forms.weight_of(name, *shape) for name in test_packed_forms.FORMS
}


@pytest.mark.parametrize("best", NAMES)
def test_a_processor_gets_the_sets_that_it_has_and_no_more(best):
    found = [isa.name for isa in module_attribute(PROCESSORS[best], "supported_isas")()]
    assert found == list(NAMES[: NAMES.index(best) + 1])


def whole_steps(rows, inputs, share):
    """Rows that lose nothing as int8: this share of the inputs is the largest, so every chunk has one."""
    steps = torch.randint(-127, 128, (rows, inputs))
    return torch.where(torch.rand(rows, inputs) < share, 127 * steps.sign(), steps) * (torch.rand(rows, 1) + 0.1)


@pytest.mark.parametrize("form", FORMS)
def test_a_packed_product_is_right_and_has_the_same_bits_on_any_set_rows_and_threads(form, monkeypatch):
    """Of two panels and two slabs. The most rows are a full tile and an odd one."""
    torch.manual_seed(0)
    weight, first = FORMS[form](40, 672), None
    x = whole_steps(55, 672, 1 if "act-order" in form else 0.7)  # an uneven group may end in a chunk of two
    x[-3, 660] = torch.nan
    for name in reversed(NAMES):
        monkeypatch.setenv(LIMIT_VARIABLE, name)
        backend = kernels("bfloat16")
        layer = backend.prepare_linear(weight=weight, bias=None)
        for rows in (55, 6, 2) if first is None else (5, 1):
            with threads(1 + rows % 3):
                backend.linear(x=x[-rows:], weight=layer, out=(found := output(rows, 40)))
            first = found if first is None else first
            assert found.nan_to_num().equal(first[-rows:].nan_to_num()), (name, rows)
    finite = x.isfinite().all(dim=1)
    assert first[~finite].isnan().all()
    rounded = weight.code_book is not None or (weight.floats and weight.bits == 8)
    assert relative_error(first[finite], x[finite] @ weight.dequantize().T) < (0.02 if rounded else 1e-5)
