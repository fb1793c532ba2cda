"""Signal handlers get their turn between the kernels of a long call."""

import copy
import signal

import pytest
import torch

import lampwork
from agreeing import assert_close
from lampwork.runtime import launching, pausing, threads
from load.harness import native_calls


class Deep(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.randn(width, width) / width**0.5
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("seen", torch.zeros(128, width))

    def forward(self, x, rows):
        self.calls += 1
        for _ in range(6):
            x = (x @ self.weight).tanh()
        self.seen += x[rows]
        return x


@pytest.fixture(params=["one thread", "OpenMP", "our team"])
def signals_at(request, monkeypatch):
    """Every slice is as short as can be. A signal comes in those whose numbers, from the first call on, are listed."""
    monkeypatch.setenv("LAMPWORK_NUM_THREADS", "1" if request.param == "one thread" else "2")
    monkeypatch.setattr(pausing, "_SLICE_NANOSECONDS", -(10**9))
    if request.param == "our team":
        monkeypatch.setattr(launching, "shares_openmp", lambda: False)
    else:
        assert request.param == "one thread" or threads.shares_openmp()
    run, wanted = pausing.Pauses.run, set()

    def run_with_signals(self, launch, addresses):
        slices = []

        def launch_and_signal(*pause):
            slices.append(launch(*pause))
            if len(slices) in wanted:
                signal.raise_signal(signal.SIGINT)
            return slices[-1]

        return run(self, launch_and_signal, addresses)

    monkeypatch.setattr(pausing.Pauses, "run", run_with_signals)
    return wanted


def warmed_up():
    model = Deep(128)
    compiled, arguments = lampwork.compile(model), (torch.randn(128, 128), torch.randperm(128))
    compiled(*arguments), compiled(*arguments)
    return model, compiled, (torch.randn(128, 128), torch.randperm(128))


def test_a_call_goes_on_after_handlers_that_return(signals_at):
    model, compiled, arguments = warmed_up()
    twin, before, handled = copy.deepcopy(model), native_calls(compiled), []
    signals_at.update(range(100))
    earlier = signal.signal(signal.SIGINT, lambda *_: handled.append(None))
    try:
        assert_close((compiled(*arguments), model.state_dict()), (twin(*arguments), twin.state_dict()))
        assert len(handled) >= 6 and native_calls(compiled) == before + 1
        with pytest.raises(IndexError):
            compiled(arguments[0], arguments[1] + 1)
    finally:
        signal.signal(signal.SIGINT, earlier)


def test_ctrl_c_stops_a_call_with_all_of_its_writes_or_none(signals_at):
    model, compiled, arguments = warmed_up()
    twin = copy.deepcopy(model)
    for number in (1, 3, 5):
        signals_at.clear(), signals_at.add(number)
        with pytest.raises(KeyboardInterrupt):
            compiled(*arguments)
        assert_close(model.state_dict(), twin.state_dict())
    signals_at.clear()
    assert_close((compiled(*arguments), model.state_dict()), (twin(*arguments), twin.state_dict()))
