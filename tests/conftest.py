"""Every test runs on a kernel cache of the run's own, and sees Lampwork's internal errors instead of a fallback."""

import importlib.metadata
import os
import signal
import sys

import pytest

import oldest_torch


def pytest_configure(config):
    config.addinivalue_line("markers", "posix: it forks, or needs signals, limits or modes that Windows lacks")


def pytest_collection_modifyitems(items):
    if not importlib.metadata.version("torch").startswith("2.11."):
        return
    reasons = oldest_torch.FAILURES | oldest_torch.CRASHES
    for item in items:
        if reason := reasons.get(item.name) or reasons.get(item.originalname):
            item.add_marker(pytest.mark.xfail(reason=reason, run=item.name not in oldest_torch.CRASHES))


def pytest_runtest_setup(item):
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("Windows lacks what it tests")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAMPWORK_CACHE_DIR", os.fspath(tmp_path_factory.mktemp("cache")))
        patch.delenv("LAMPWORK_DISABLE", raising=False)
        yield


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LAMPWORK_CACHE_DIR", os.fspath(tmp_path / "cache"))


@pytest.fixture(scope="session", autouse=True)
def interrupts_raise():
    """A shell's background job starts with Ctrl-C ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def internal_errors_raise(monkeypatch):
    monkeypatch.setattr("lampwork.building.programs.raise_internal_errors", True)
    monkeypatch.setattr("lampwork.backends.cpu.blocks.verifies_kernels", True)
    yield
    if "lampwork.api.compiling" in sys.modules:
        sys.modules["lampwork.api.compiling"].reset()
