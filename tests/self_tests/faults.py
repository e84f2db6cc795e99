"""Backends that are right but for one fault. Most show only past a tile, a block or a split."""

from textwrap import indent

CPU_KERNELS = "from core_engine_builtin.cpu.kernels import CpuKernels as Base\n"
CPU_ATTENTION = "from core_engine_builtin.cpu.attention import CpuAttention as Base\n"


def after(method, fault):
    """A backend whose `method` does its work and then runs `fault`, in which the arguments are attributes of `a`."""
    return f"""
import torch, types
class Backend(Base):
    def {method}(self, **arguments):
        result, a = super().{method}(**arguments), types.SimpleNamespace(**arguments)
{indent(fault, " " * 8)}
        return result
"""


def before(method, fault):
    return f"""
import dataclasses, torch, types
class Backend(Base):
    def {method}(self, **arguments):
        a = types.SimpleNamespace(**arguments)
{indent(fault, " " * 8)}
        return super().{method}(**vars(a))
"""


def with_spec(change):
    return before("__init__", f"a.spec = dataclasses.replace(a.spec, {change})")


def in_each_sequence(fault):
    """`fault` sees one sequence's `rows` of `a.out` and its `length`."""
    loop = "for i, length in enumerate(self._batch.sequence_lengths):\n"
    return after("run", f"{loop}    rows = a.out[slice(*self._batch.query_starts[i : i + 2])]\n    {fault}")


# By name: the model that shows it, and the source.
KERNELS = {
    "NaN": ("llama", after("linear", "a.out.fill_(torch.nan)")),
    "an exception": ("llama", after("rotary", "raise RuntimeError('no kernel image')")),
    "two percent too much": ("llama", after("rms_norm", "a.out.mul_(1.02)")),
    "rows past a tile of 16": ("llama", after("linear", "a.out[16:] = 0")),
    "rows past a tile of 256": ("llama", after("linear", "a.out[256:] = 0")),
    "the path for one row": ("llama", after("linear", "if len(a.x) == 1: a.out.neg_()")),
    "outputs past a tile of 1,024": ("llama", after("linear", "a.out[:, 1024:] = 0")),
    "inputs past a split of 1,024": ("llama", before("linear", "a.x = a.x.clone(); a.x[:, 1024:] = 0")),
    "the rest of a tile of inputs": (
        "llama",
        before("linear", "a.x = a.x.clone(); a.x[:, -(a.x.shape[1] % 128):] = 0"),
    ),
    "the last token of the head": ("llama", after("linear", "a.out[:, 5002:] = 0")),
    "an index of 12 bits": ("llama", before("embed", "a.token_ids = a.token_ids % 4096")),
    "a norm past 512 columns": ("llama", after("rms_norm", "a.out[..., 512:] = 0")),
    "a residual that is not kept": ("llama", after("add_rms_norm", "a.residual.sub_(a.x)")),
    "heads past the eighth": ("llama", before("rotary", "a.query = a.query[:, :8]")),
    "positions past 2,048": ("llama", before("rotary", "a.positions = a.positions % 2048")),
    "another activation": ("llama", before("gated_activation", "a.activation = 'gelu_tanh'")),
    "a write past a row": (
        "llama",
        after("linear", "a.out.as_strided((1,), (1,), a.out.storage_offset() - 1).zero_()"),
    ),
    "experts past the 32nd": ("qwen3_moe", before("mixture", "a.chosen = a.chosen % 32")),
    "shares that do not add up": ("qwen3_moe", after("route", "a.shares.mul_(0.9)")),
    "a scan past a chunk of 64": ("qwen3_next", after("gated_delta_rule", "a.out[64:] = 0")),
    "a state that is lost": ("qwen3_next", after("convolve", "a.state.zero_()")),
}
ADAPTERS = {
    "rows past a tile of 256": before("add_low_rank", "a.slots = a.slots.clone(); a.slots[256:] = 0"),
    "outputs past a tile of 1,024": after("add_low_rank", "a.out[:, 1024:] = 0"),
    "inputs past a split of 1,024": before("add_low_rank", "if a.x.dim() == 2: a.x = a.x.clone(); a.x[:, 1024:] = 0"),
    "an index of 10 bits": before("add_low_rank", "if a.x.dim() == 1: a.x = a.x % 1024"),
}
ENCODERS = {
    "a norm past 512 columns": after("layer_norm", "a.out[:, 512:] = 0"),
    "outputs past a tile of 1,024": after("activated_linear", "a.out[:, 1024:] = 0"),
    "inputs past a split of 512": before("activated_linear", "a.x = a.x.clone(); a.x[:, 512:] = 0"),
    "no tanh in the head": before("soft_cap", "return"),
}
ATTENTION = {
    "NaN": ("llama", after("run", "a.out.fill_(torch.nan)")),
    "an exception": ("llama", after("run", "raise RuntimeError('no kernel image')")),
    "the first block alone": ("llama", before("plan", "a.batch.block_tables[:, 1:] = a.batch.block_tables[:, :1]")),
    "blocks taken for neighbours": ("llama", before("plan", "a.batch.block_tables.sort()")),
    "a copy that is not made": ("llama", before("copy_blocks", "return")),
    "keys past a split of 256": ("llama", with_spec("sliding_window=256")),
    "keys past a split of 1,024": ("llama", with_spec("sliding_window=1024")),
    "decoding past a split": ("llama", in_each_sequence("if len(rows) == 1 and length > 512: rows.mul_(2)")),
    "queries past a tile of 128": ("llama", in_each_sequence("rows[128:] = 0")),
    "sequences past the 32nd": ("llama", in_each_sequence("if i >= 32: rows.zero_()")),
    "heads past the eighth": ("llama", after("run", "a.out[:, 8:] = 0")),
    "heads in the wrong group": ("llama", before("run", "a.key, a.value = a.key.flip(1), a.value.flip(1)")),
    "a window that is ignored": ("mistral", with_spec("sliding_window=None")),
    "a window one too long": ("mistral", with_spec("sliding_window=a.spec.sliding_window + 1")),
    "a cap that is ignored": ("gemma2", with_spec("soft_cap=None")),
    "sinks that are ignored": ("gpt_oss", before("run", "a.sinks = None")),
}
NO_SPANS = "a.batch = dataclasses.replace(a.batch, last_visible=None)"
WORKERS = {
    "a replay that does nothing": after("capture", "result = lambda: None"),
    "a capture that raises": after("capture", "raise RuntimeError('out of graphs')"),
    "a device that does not compute": after("device", "result = 'meta'"),
}
QUANTIZATION = {
    "doubled scales": "replace(weight, scales=2 * weight.scales)",
    "a zero point off by one": "replace(weight, zeros=weight.zeros + 1)",
    "groups past the first": "replace(weight, groups=weight.groups * 0)",
    "codes past their bits": "replace(weight, codes=weight.codes + 16)",
}


def reading(weight):
    """engine-gptq's method, which returns `weight` in place of what it has read."""
    start = "from dataclasses import replace\nfrom engine_gptq.method import Gptq as Base\n"
    return start + after("read", f"weight = result\nresult = weight and {weight}")
