"""Writes a checkpoint with autoawq."""

from typing import Any

import torch
from core_engine.plugin import ConfigError, LibraryCall, WriteJob
from torch import Tensor

load = LibraryCall(
    "awq.models.auto:AutoAWQForCausalLM.from_pretrained", positional=1, keywords=("torch_dtype", "trust_remote_code")
)
quantize = LibraryCall(
    "awq.models.base:BaseAWQForCausalLM.quantize",
    positional=1,
    keywords=(
        "quant_config",
        "calib_data",
        "duo_scaling",
        "apply_clip",
        "max_calib_samples",
        "max_calib_seq_len",
        "quantizer_cls",
    ),
)
best_clip = LibraryCall("awq.quantize.quantizer:AwqQuantizer._compute_best_clip", positional=3)
save = LibraryCall("awq.models.base:BaseAWQForCausalLM.save_quantized", positional=2)

PACKED_OUTPUTS = 32
CLIPPED_OUTPUTS = 64


def write_checkpoint(job: WriteJob) -> None:
    group_size = job.fitting_group_size()
    if group_size == -1:
        raise ConfigError("autoawq cannot write one group for a whole row\n  fix: leave out --group-size")
    wrapper = load(job.model, torch_dtype="auto", trust_remote_code=job.trust_remote_code)
    model = wrapper.model
    outputs = quantizable_outputs(model)
    stored_type, on_cpu = model.dtype, not torch.cuda.is_available()
    if on_cpu:
        model.float()  # most CPUs multiply 16-bit floats many times slower
    quantize(
        wrapper,
        quant_config={"w_bit": job.bits, "q_group_size": group_size, "zero_point": True, "version": "GEMM"},
        calib_data=[list(window) for window in job.calibration],
        # On a CPU, autoawq's backup of a weight is the weight itself, so the first scales that it tries stay
        # in it. Without duo scaling those are all 1.
        duo_scaling=not on_cpu,
        apply_clip=not any(count % CLIPPED_OUTPUTS for count in outputs),
        max_calib_samples=len(job.calibration),
        max_calib_seq_len=len(job.calibration[0]),
        quantizer_cls=quantizer_class(on_cpu=on_cpu),
    )
    for parameter in model.parameters():  # the packed tensors are buffers, and keep their types
        parameter.data = parameter.data.to(stored_type)
    model.config.use_cache = True  # autoawq turns it off to calibrate
    save(wrapper, str(job.out))


def quantizable_outputs(model: Any) -> set[int]:
    """How many outputs the layers to be quantized have. Refuses a model that autoawq would fail on half way."""
    if any(weight.ndim == 3 for name, weight in model.named_parameters() if "experts" in name):
        raise ConfigError(
            "autoawq cannot quantize experts as transformers 5 holds them\n"
            "  fix: --python PATH, of an environment with autoawq and transformers 4.51\n"
            "  or:  --method gptq"
        )
    outputs = set()
    for name, layer in model.named_modules():
        is_router = name.endswith("gate")
        if isinstance(layer, torch.nn.Linear) and not is_router and layer is not model.get_output_embeddings():
            if layer.out_features % PACKED_OUTPUTS:
                raise ConfigError(
                    f"autoawq packs outputs by {PACKED_OUTPUTS}, and {name} has {layer.out_features}\n"
                    "  fix: --method gptq or --method bitsandbytes"
                )
            outputs.add(layer.out_features)
    return outputs


def quantizer_class(*, on_cpu: bool) -> Any:
    from awq.quantize.quantizer import AwqQuantizer

    class QuickClipping(AwqQuantizer):  # type: ignore[misc]
        """The search for clipping ranges costs weights times tokens, which on a CPU is nearly all of the time.

        A group's squared error depends on its inputs X only through X'X. So the search gets R from X = QR, which
        has the same product and only as many rows as the group has inputs.
        """

        def _compute_best_clip(self, weight: Tensor, inputs: Tensor) -> Tensor:
            by_group = inputs.reshape(-1, weight.shape[1] // self.group_size, self.group_size).transpose(0, 1)
            few = torch.linalg.qr(by_group, mode="r").R.transpose(0, 1).flatten(1).contiguous()
            return torch.cat([best_clip(self, rows, few) for rows in weight.split(CLIPPED_OUTPUTS)])

    return QuickClipping if on_cpu else AwqQuantizer
