"""Writes a checkpoint with autoawq."""

import torch
from core_engine.plugin import ConfigError, LibraryCall, WriteJob

load = LibraryCall(
    "awq.models.auto:AutoAWQForCausalLM.from_pretrained", positional=1, keywords=("torch_dtype", "trust_remote_code")
)
quantize = LibraryCall(
    "awq.models.base:BaseAWQForCausalLM.quantize",
    positional=1,
    keywords=("quant_config", "calib_data", "duo_scaling", "apply_clip", "max_calib_samples", "max_calib_seq_len"),
)
save = LibraryCall("awq.models.base:BaseAWQForCausalLM.save_quantized", positional=2)


def write_checkpoint(job: WriteJob) -> None:
    group_size = job.fitting_group_size()
    if group_size == -1:
        raise ConfigError("autoawq cannot write one group for a whole row\n  fix: leave out --group-size")
    wrapper = load(job.model, torch_dtype="auto", trust_remote_code=job.trust_remote_code)
    model = wrapper.model
    if any(weight.ndim == 3 for name, weight in model.named_parameters() if "experts" in name):
        raise ConfigError(
            "autoawq cannot quantize experts as transformers 5 holds them\n"
            "  fix: --python PATH, of an environment with autoawq and transformers 4.51\n"
            "  or:  --method gptq"
        )
    outputs = {
        name: layer.out_features
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear)
        and layer is not model.get_output_embeddings()
        and not name.endswith("gate")
    }
    if odd := next((name for name, count in outputs.items() if count % 32), None):
        raise ConfigError(
            f"autoawq packs outputs by 32, and {odd} has {outputs[odd]}\n  fix: --method gptq or --method bitsandbytes"
        )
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
        apply_clip=not any(count % 64 for count in outputs.values()),  # its search takes 64 outputs at a time
        max_calib_samples=len(job.calibration),
        max_calib_seq_len=len(job.calibration[0]),
    )
    for parameter in model.parameters():  # the packed tensors are buffers, and keep their types
        parameter.data = parameter.data.to(stored_type)
    model.config.use_cache = True  # autoawq turns it off to calibrate
    save(wrapper, str(job.out))
