import signal
import subprocess
import sys

import pytest

from ppl.runtime.stepping import run_in_chunks


class Counter:
    total = 1000

    def __init__(self, interrupts=0):
        self.step, self.interrupts = 0, interrupts

    @property
    def finished(self):
        return self.step == self.total

    def advance(self, most):
        for _ in range(self.interrupts):
            signal.raise_signal(signal.SIGINT)
        self.step = min(self.total, self.step + most)

    def status(self):
        return "counting"


def test_a_run_is_saved_on_the_way_and_its_end_is_left_to_the_caller():
    run, saved = Counter(), []
    run_in_chunks(run, label="Count", save=lambda: saved.append(run.step))
    assert run.finished and 0 < saved[-1] < 1000


def test_the_first_ctrl_c_keeps_the_work_and_the_second_propagates():
    before, run, saved = signal.getsignal(signal.SIGINT), Counter(interrupts=1), []
    run_in_chunks(run, label="Count", save=lambda: saved.append(run.step))
    assert 0 < saved[-1] == run.step < 1000
    with pytest.raises(KeyboardInterrupt):
        run_in_chunks(Counter(interrupts=2), label="Count")
    assert signal.getsignal(signal.SIGINT) is before


@pytest.mark.parametrize(("progress", "shown"), [(True, True), (None, False), (False, False)])
def test_the_bar_shows_only_when_asked_for_or_watched(capsys, monkeypatch, progress, shown):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    run_in_chunks(Counter(), label="Count", progress=progress)
    assert ("1000/1000" in capsys.readouterr().err) == shown


def test_importing_changes_no_setting_and_loads_nothing_heavy():
    script = """
import sys, jax
before = dict(jax.config.values)
import ppl
from ppl.inference import guides, laplace, mcmc, optimize, svi
assert dict(jax.config.values) == before
heavy = {"optax", "scipy", "pandas", "narwhals", "networkx", "lark", "tqdm", "arviz", "matplotlib"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # refused once a back end has started
assert not jax.live_arrays()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
