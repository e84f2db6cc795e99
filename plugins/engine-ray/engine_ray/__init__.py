"""Ray as an executor."""

from core_engine.plugin import Descriptor, Library, features, hookimpl


@hookimpl
def core_engine_executor() -> list[Descriptor]:
    return [
        Descriptor(
            name="ray",
            implementation="engine_ray.executor:RayExecutor",
            contract="1.1",
            priority=-1,  # Joining a cluster is never a side effect of having the plugin installed.
            features=frozenset(
                {features.TENSOR_PARALLEL, features.DATA_PARALLEL, features.OWN_PROCESSES, features.REMOTE_DEVICES}
            ),
            libraries=(Library(distribution="ray", module="ray", versions=">=2.40"),),
        )
    ]
