"""Stand-ins for machines that are not at hand: the files of /sys/devices, written from their published layouts."""

from dataclasses import dataclass

from core_engine_builtin.cpu.topology import read_cores


@dataclass
class Described:
    cpus: tuple
    socket: int = 0
    node: int = 0
    cache: int = 0
    capacity: int | None = None
    atom: bool = False


MACHINES = {
    # 2 x 64 cores, 8 to a cache. A core's second thread is numbered after all the first ones.
    "epyc": [Described((c, c + 128), socket=c // 64, node=c // 64, cache=c // 8) for c in range(128)],
    # 2 x 16 cores whose numbers alternate between the sockets, each of which is one cache and two nodes.
    "xeon": [Described((c, c + 32), socket=c % 2, node=c % 2 + c // 16 * 2, cache=c % 2) for c in range(32)],
    "alder lake": [
        *(Described((2 * c, 2 * c + 1), capacity=1024) for c in range(8)),
        *(Described((c,), capacity=1024, atom=True) for c in range(16, 24)),
    ],
    "graviton": [Described((c,), capacity=1024) for c in range(64)],
    "big.LITTLE": [Described((c,), capacity=414 if c < 4 else 1024) for c in range(8)],
}


def as_list(cpus):
    cpus = set(cpus)
    firsts, lasts = (sorted(cpu for cpu in cpus if cpu + step not in cpus) for step in (-1, 1))
    return ",".join(
        f"{first}-{last}" if last > first else f"{first}" for first, last in zip(firsts, lasts, strict=True)
    )


def describe(sysfs, machine):
    def all_with(**same):
        return as_list(cpu for core in machine if same.items() <= vars(core).items() for cpu in core.cpus)

    files = {f"system/node/node{node}/cpulist": all_with(node=node) for node in {core.node for core in machine}}
    files["system/node/node9/cpulist"] = ""  # memory without processors
    if atoms := all_with(atom=True):
        files["cpu_atom/cpus"] = atoms
    for core in machine:
        own = {
            "topology/thread_siblings_list": as_list(core.cpus),
            "topology/physical_package_id": core.socket,
            "cache/index2/level": 2,
            "cache/index2/shared_cpu_list": as_list(core.cpus),
            "cache/index3/level": 3,
            "cache/index3/shared_cpu_list": all_with(cache=core.cache),
        } | ({"cpu_capacity": core.capacity} if core.capacity else {})
        files |= {f"system/cpu/cpu{cpu}/{name}": value for cpu in core.cpus for name, value in own.items()}
    for name, value in files.items():
        (sysfs / name).parent.mkdir(parents=True, exist_ok=True)
        (sysfs / name).write_text(f"{value}\n")


def cores_of(folder, name, cpus=None):
    """As the engine reads them, perhaps within a CPU set."""
    if not (folder / name).exists():
        describe(folder / name, MACHINES[name])
    return read_cores(frozenset(cpus or (cpu for core in MACHINES[name] for cpu in core.cpus)), folder / name)
