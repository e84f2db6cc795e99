import itertools

from core_engine.runner.host import WorkerHost


def fail_step(monkeypatch, number):
    """Of those that workers in this process run from now on, counted from 0."""
    launch, numbers = WorkerHost.launch, itertools.count()

    def launch_or_fail(host, *, step):
        if next(numbers) == number:
            raise RuntimeError("a fault")
        launch(host, step=step)

    monkeypatch.setattr(WorkerHost, "launch", launch_or_fail)
