import gc
import itertools
import os
import signal
from pathlib import Path

import jax
import pytest

from ppl.inference.core import reuse

os.environ.setdefault("MPLBACKEND", "Agg")

# The tests spend most of their time tracing and compiling, and these settings shorten that.
gc.set_threshold(50_000, 20, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)
if jax.__version_info__ < (0, 11):
    _FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", _FLAGS)

# A job that a shell starts in the background ignores Ctrl-C, and ppl then ignores it too.
signal.signal(signal.SIGINT, signal.default_int_handler)

_MODULES = itertools.count(1)


@pytest.fixture(scope="session")
def reference_data():
    """The folder of public data sets and reference answers, which the repository does not ship."""
    folder = os.environ.get("PPL_REFERENCE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set PPL_REFERENCE_DATA to the folder of reference data")
    return Path(folder)


@pytest.fixture(scope="module", autouse=True)
def few_executables():
    """Each executable maps some pages, and Linux lets a process have only 65,530 mappings."""
    if next(_MODULES) % 20 == 0:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def nothing_remembered():
    """A test that patches a rewrite must neither meet nor leave what an earlier fit derived."""
    reuse.forget()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
