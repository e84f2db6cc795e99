import os
import signal
import subprocess
import sys

import psutil
import pytest
from core_engine_builtin.cpu.topology import allowed_cpus, read_cores

from tests.distributed.hosts import ROOT
from tests.distributed.stand_in import PID, running

UNGUARDED_SCRIPT = """
import os, signal, time
from tests.distributed.stand_in import PID, running

print("top level", flush=True)
with running("mp") as executor:
    pids = executor.broadcast(call=PID)
    try:
        os.killpg(0, signal.SIGINT)  # what the terminal does on Ctrl-C
        time.sleep(60)
    except KeyboardInterrupt:
        print(all(executor.broadcast(call=PID) == pids for _ in range(100)))
"""


@pytest.mark.skipif(len(read_cores(allowed_cpus())) < 2, reason="needs two cores")
def test_replicas_run_on_cores_of_their_own_and_leave_the_drivers_alone():
    before = os.sched_getaffinity(0)
    with (
        running("mp", world_size=1, replica=0, num_replicas=2) as first,
        running("mp", world_size=1, replica=1, num_replicas=2) as second,
    ):
        cpus = [os.sched_getaffinity(executor.broadcast(call=PID)[0]) for executor in (first, second)]
    assert cpus[0].isdisjoint(cpus[1])
    assert os.sched_getaffinity(0) == before


def test_a_stop_that_signals_every_process_spares_workers_from_their_first_moment():
    before = set(psutil.Process().children())
    with running("mp", world_size=1) as executor:
        [worker] = set(psutil.Process().children()) - before
        for _ in ("while it imports", "while it serves"):
            worker.send_signal(signal.SIGTERM)
            worker.send_signal(signal.SIGINT)
            assert executor.broadcast(call=PID) == [worker.pid]
    assert not worker.is_running()


def test_a_script_needs_no_main_guard_and_ctrl_c_reaches_only_the_driver(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        start_new_session=True,
        capture_output=True,
        text=True,
    )
    assert (result.stdout, result.stderr) == ("top level\nTrue\n", "")
