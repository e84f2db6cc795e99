"""GPTQ checkpoints. Reading needs no library; writing drives gptqmodel, or auto-gptq, which it succeeds."""

from core_engine.plugin import Broken, Descriptor, Library, features, hookimpl

GPTQMODEL = Library(
    distribution="gptqmodel",
    module="gptqmodel",
    versions=">=7",
    pip_options="--no-deps",  # it asks for the newest torch, and works with older ones
    companions=(
        *("accelerate", "datasets", "defuser", "device-smi", "logbar", "ninja", "pillow", "protobuf", "pypcre"),
        *("requests", "threadpoolctl", "tokenicer", "torchao"),
    ),
    capability=features.WRITE_CHECKPOINTS,
    one_of="writer",
)
AUTO_GPTQ = Library(
    distribution="auto-gptq",
    module="auto_gptq",
    versions=">=0.7.1",
    broken=(
        Broken(
            versions=">=0",
            beside="transformers>=5",
            reason="it imports no_init_weights, which transformers 5 moved",
            remedy="core-engine quantize --python PATH, of an environment with auto-gptq and transformers 4.51",
        ),
    ),
    capability=features.WRITE_CHECKPOINTS,
    one_of="writer",
)


@hookimpl
def core_engine_quantization() -> list[Descriptor]:
    return [
        Descriptor(
            name="gptq",
            implementation="engine_gptq.method:Gptq",
            contract="1.1",
            side_files=("quantize_config.json",),
            weight_files=("gptq_model*.bin",),
            aliases=("gptq_marlin",),
            features=frozenset({features.WRITE_CHECKPOINTS, features.CALIBRATION}),
            libraries=(GPTQMODEL, AUTO_GPTQ),
        )
    ]
