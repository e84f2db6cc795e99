"""A process for each rank, on this machine. Steps travel over socket pairs and ranks meet in a private file."""

import os
import socket
import sys
from contextlib import ExitStack
from tempfile import TemporaryDirectory

from core_engine.plugin import ExecutorSpec, Placement, RemoteExecutor, RemoteWorker, WorkerProcess, machine

from core_engine_builtin.cpu.topology import allowed_cpus, read_cores
from core_engine_builtin.executors.cores import share_of


class MpExecutor(RemoteExecutor):
    @classmethod
    def unsupported(cls, *, spec: ExecutorSpec) -> list[str]:
        return [] if sys.platform == "linux" else ["it needs Linux, which can end a worker together with its driver"]

    def launch(self, *, cleanup: ExitStack) -> list[RemoteWorker]:
        spec, cores = self.spec, read_cores(allowed_cpus())
        total = spec.world_size * spec.num_replicas
        rendezvous = None
        if spec.world_size > 1:
            rendezvous = f"file://{cleanup.enter_context(TemporaryDirectory(prefix='core-engine-'))}/rendezvous"
        on_cpu = spec.device_type == "cpu"
        workers = []
        for rank in range(spec.world_size):
            index = spec.replica * spec.world_size + rank
            share = share_of(cores, index=index, workers=total)
            threads = _capped(machine.within_cpu_quota(share.threads, workers=total))
            ours, theirs = map(cleanup.enter_context, socket.socketpair())
            process = WorkerProcess(connection=theirs, threads=threads, cpus=share.cpus if on_cpu else ())
            cleanup.callback(process.kill)
            placement = Placement(
                rank=rank,
                device_index=0 if on_cpu else index,
                threads=threads,
                workers_on_host=total,
                rendezvous=rendezvous,
            )
            location = f"pid {process.pid} on {socket.gethostname()}"
            workers.append(RemoteWorker(connection=ours, placement=placement, location=location, report=process.report))
        return workers


def _capped(threads: int) -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(threads, int(limit))) if limit.isdecimal() else threads
