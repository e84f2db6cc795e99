"""The worker for NVIDIA cards."""

from core_engine.plugin import Descriptor, features, hookimpl


@hookimpl
def core_engine_worker() -> list[Descriptor]:
    return [
        Descriptor(
            name="cuda",
            implementation="core_engine_builtin.cuda.worker:CudaWorker",
            contract="1.1",
            priority=20,
            devices=("cuda",),
            features=frozenset({features.TENSOR_PARALLEL}),
            note="Has not yet run on a GPU, only on a stand-in for one.",
        )
    ]
