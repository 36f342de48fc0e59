"""A file holds only what was read, survives a bad disk, and shows any damage."""

import errno
import os
import signal
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import ppl
from ppl import distributions as dist
from ppl.inference import exact, laplace, svi
from ppl.runtime import archive, files

SECRET = 1234.5678
COLUMNS = {
    "x": [1.0, 2.0, 3.0],
    "y": [2.1, 3.9, 6.0],
    "email": ["ann@a", "bo@b", "cy@c"],
    "salary": [SECRET] * 3,
}


def line(x, y):
    with ppl.plate("row", len(x)):
        ppl.observe("y", dist.Normal(jnp.asarray(x), 1), y)


def regression(x, y):
    line(ppl.sample("slope", dist.Normal(0, 5)) * x, y)


MODELS = {
    "one argument": lambda data: regression(data["x"], data.get("y")),
    "keywords": lambda **columns: regression(columns["x"], columns.get("y")),
    "the rest": lambda x, y=None, **rest: regression(x, y),
    "unused": lambda x, y=None, email=None, salary=None: regression(x, y),
}


def leaks(path):
    return any(x in path.read_bytes() for x in (b"ann@a", np.float64(SECRET).tobytes()))


@pytest.mark.parametrize("name", MODELS)
def test_unread_columns_are_not_saved(name, tmp_path):
    model, path, frame = MODELS[name], tmp_path / "fit", pd.DataFrame(COLUMNS)
    fit = exact.fit(model, frame)
    fit.save(path)
    assert not leaks(path)
    for loaded in (ppl.load(path, model), ppl.load(path, model, data=frame)):
        for new in (None, {"x": [5.0]}, frame):
            assert (loaded.predict(new, seed=0)["y"] == fit.predict(new, seed=0)["y"]).all()
        loaded.save(path)
        assert not leaks(path)


def test_an_argument_that_only_steers_the_model_is_kept(tmp_path):
    def model(x, y, email, salary):
        regression(x if salary is None else 2 * x, y)

    fit = exact.fit(model, COLUMNS)
    fit.save(tmp_path / "fit")
    assert not leaks(tmp_path / "fit")  # that it is there matters, but not what it holds
    loaded = ppl.load(tmp_path / "fit", model)
    assert (loaded.predict(seed=0)["y"] == fit.predict(seed=0)["y"]).all()


def test_a_model_that_comes_to_read_a_column_asks_for_the_data(tmp_path):
    def edited(data):
        regression(data["x"], data["y"])
        ppl.deterministic("payroll", jnp.sum(data["salary"]))

    exact.fit(MODELS["one argument"], COLUMNS).save(tmp_path / "fit")
    with pytest.raises(ppl.Error, match=r"salary.*data=data"):
        ppl.load(tmp_path / "fit", edited)
    loaded = ppl.load(tmp_path / "fit", edited, data=COLUMNS)
    assert loaded.predict(draws=1)["payroll"] == pytest.approx(3 * SECRET)


def test_a_checkpoint_neither_keeps_nor_compares_unread_columns(tmp_path):
    model, path = MODELS["one argument"], tmp_path / "run"
    first = laplace.fit(model, COLUMNS, checkpoint=path)
    assert not leaks(path)
    assert laplace.fit(model, COLUMNS | {"salary": [0.0] * 3}, checkpoint=path).seed == first.seed
    with pytest.raises(ppl.DataError, match="other data"):
        laplace.fit(model, COLUMNS | {"x": [0.0] * 3}, checkpoint=path)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::ppl.ConvergenceWarning")
def test_what_only_the_guide_reads_is_kept(tmp_path):
    def guide(data):
        ppl.sample("slope", dist.Normal(ppl.param("weight", 0.0) * data["hint"].mean(), 0.3))

    model, path = MODELS["one argument"], tmp_path / "fit"
    svi.fit(model, guide, COLUMNS | {"hint": [1.0, 3.0, 2.0]}, steps=50, seed=0).save(path)
    assert not leaks(path)
    assert svi.load(path, model, guide).sample(2)["slope"].shape == (2,)


def test_a_run_outlives_a_full_disk(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    data = {"x": COLUMNS["x"], "y": COLUMNS["y"]}
    monkeypatch.setattr(np, "savez", full)
    with pytest.warns(ppl.DataWarning, match="No space left") as caught:
        fit = laplace.fit(regression, data, seed=0, checkpoint=tmp_path / "run")
    assert len(caught) == 1 and not list(tmp_path.iterdir())
    assert fit.mean("slope") == pytest.approx(27.9 / 14.04)
    with pytest.raises(ppl.DataError, match="No space left"):
        fit.save(tmp_path / "fit")


KILLED = """
import os, pathlib, runpy, signal, sys
with runpy.run_path(sys.argv[1])["replacing"](pathlib.Path(sys.argv[2])) as file:
    file.write(b"new")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_write_leaves_only_the_old_file(tmp_path):
    path = tmp_path / "fit"
    path.write_bytes(b"old")
    done = subprocess.run([sys.executable, "-c", KILLED, files.__file__, path])
    assert done.returncode == -signal.SIGKILL and path.read_bytes() == b"old"
    if (unnamed := files._unnamed_file(tmp_path)) is None:
        archive.write(path, {})  # on this system the next write tidies up
    else:
        unnamed.close()
    assert list(tmp_path.iterdir()) == [path]


def test_a_write_removes_abandoned_files_but_not_those_in_use(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    path = tmp_path / "fit"
    (tmp_path / ".fit.0123abcd.tmp").touch()
    with files.replacing(path) as file:
        archive.write(path, {})
        file.write(b"last")
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"last"


def damaged(path, original, positions):
    rng = np.random.default_rng(0)
    for position in positions:
        raw = bytearray(original)
        raw[position] ^= 1 << rng.integers(8)
        path.write_bytes(raw)
        yield path


def test_a_damaged_byte_is_refused_wherever_it_lies(tmp_path):
    path = tmp_path / "fit"
    exact.fit(lambda: ppl.sample("x", dist.Bernoulli(0.5))).save(path)
    original = path.read_bytes()
    assert "header" in np.load(path)
    size = len(original)
    for each in damaged(path, original, [*range(0, size, 13), *range(size - 100, size)]):
        with pytest.raises(ppl.DataError):
            ppl.load(each)


def test_a_damaged_array_header_is_refused_in_a_file_with_no_checksum(tmp_path):
    path = tmp_path / "fit.npz"
    archive.write(path, {"draws": np.zeros((4, 1000))})
    np.savez(path, **dict(np.load(path)))
    original = path.read_bytes()
    start = original.rindex(b"\x93NUMPY")
    for each in damaged(path, original, range(start, start + 128)):
        with pytest.raises(ppl.DataError):
            archive.read(each, "draws")


def test_names_and_labels_cannot_steer_a_terminal():
    red = "\x1b[31m"

    def model(y):
        with ppl.plate(f"{red}plate", [f"{red}a", "b\x07"]):
            state = ppl.sample(f"{red}site", dist.Categorical([0.5, 0.5], states=[red, "\x9b"]))
            ppl.observe(f"{red}y", dist.Poisson(1.0 + state), y)

    with pytest.raises(ppl.Error) as caught:
        exact.fit(model, [1, -1])
    fit = exact.fit(model, [1, 2])
    texts = [ppl.explain(model, [1, 2]), fit, fit._repr_html_(), caught.value]
    assert all(str(text).replace("\n", "").isprintable() for text in texts)
    assert "\\x1b[31msite" in str(texts[0])
