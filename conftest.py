"""Every test ends, and behaves the same however pytest was started. The usual time limit is in pyproject.toml."""

import os
import signal
from collections import Counter

import pytest

SLOW_SECONDS = 3600
SECONDS_TO_LET_GO = 10
LIMIT, CASES_SEEN = pytest.StashKey(), pytest.StashKey()
WITHOUT_SELF_TEST = (
    *("tests/chat/", "tests/engine/", "tests/gguf_files/test_families", "tests/families/test_caches"),
    *("tests/model/test_architectures", "tests/testing/test_architecture", "tests/zoo/", "tests/speculation/"),
)


def pytest_configure(config):
    os.environ.setdefault("CORE_ENGINE_CACHE", str(config.rootpath / ".pytest_cache"))  # not the user's own
    # A shell starts a background job with SIGINT ignored. Children inherit that, but not a handler.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module", autouse=True)
def self_test_only_where_it_adds_something(request):
    """It takes about half a second for each new shape of model."""
    with pytest.MonkeyPatch.context() as patch:
        if request.node.nodeid.startswith(WITHOUT_SELF_TEST):
            patch.setenv("CORE_ENGINE_SKIP_SELF_TEST", "1")
        yield


def pytest_itemcollected(item):
    if thinned := item.get_closest_marker("thinned"):
        seen = item.config.stash.setdefault(CASES_SEEN, Counter())
        if seen[item.function] % thinned.args[0]:
            item.add_marker(pytest.mark.slow)
        seen[item.function] += 1
    if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
        item.add_marker(pytest.mark.timeout(SLOW_SECONDS))


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_timeout_set_timer(item, settings):
    """Repeats the alarm: on its way out, a test often waits for the process or thread that hangs."""
    started = yield
    if settings.method == "signal":
        item.stash[LIMIT] = settings
        signal.setitimer(signal.ITIMER_REAL, settings.timeout, min(settings.timeout, SECONDS_TO_LET_GO))
    return started


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    """pytest-timeout stops its clock when a test fails, but fixtures can still hang."""
    if LIMIT in item.stash and not item.stash[LIMIT].func_only:
        item.ihook.pytest_timeout_set_timer(item=item, settings=item.stash[LIMIT])
