"""Checkpoints of 8-bit and 4-bit floats. Reading needs no library."""

from core_engine.plugin import Descriptor, hookimpl


@hookimpl
def core_engine_quantization() -> list[Descriptor]:
    return [
        Descriptor(name="fp8", implementation="engine_fp8.fp8:Fp8", contract="1.1", aliases=("mxfp8",)),
        Descriptor(name="mxfp4", implementation="engine_fp8.mxfp4:Mxfp4", contract="1.1"),
        Descriptor(
            name="modelopt",
            implementation="engine_fp8.modelopt:ModelOpt",
            contract="1.1",
            side_files=("hf_quant_config.json",),
            settings_keys=("quant_algo",),
            aliases=("modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"),
        ),
    ]
