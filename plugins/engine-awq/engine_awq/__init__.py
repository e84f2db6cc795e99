"""AWQ checkpoints. Reading needs no library; writing drives autoawq."""

from core_engine.plugin import Descriptor, Library, features, hookimpl


@hookimpl
def core_engine_quantization() -> list[Descriptor]:
    return [
        Descriptor(
            name="awq",
            implementation="engine_awq.method:Awq",
            contract="1.1",
            side_files=("quant_config.json",),
            aliases=("awq_marlin",),
            features=frozenset({features.WRITE_CHECKPOINTS, features.CALIBRATION}),
            libraries=(
                Library(
                    distribution="autoawq",
                    module="awq",
                    versions=">=0.2.9",
                    pip_options="--no-deps",  # it asks for triton, which can replace torch's own
                    companions=("accelerate", "datasets"),
                    capability=features.WRITE_CHECKPOINTS,
                ),
            ),
        )
    ]
