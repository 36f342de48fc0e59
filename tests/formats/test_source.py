"""What both readers share: encodings, compression, limits, and damaged files."""

import gzip
import random
import re

import numpy as np
import pytest

from ppl.errors import DataError
from ppl.formats import source
from ppl.formats.bif import read_bif
from ppl.formats.uai import read_uai
from tests.formats.samples import BAYES, LAWN, MARKOV, damaged

each_sample = pytest.mark.parametrize(
    ("read", "text"),
    [(read_bif, LAWN.replace("damp", "humidité")), (read_uai, MARKOV), (read_uai, BAYES)],
    ids=["bif", "markov", "bayes"],
)


def contents(network):
    return dict(network.states), [table.tolist() for table in network.graph.tables]


@each_sample
def test_line_ends_a_byte_order_mark_and_gzip_change_nothing(tmp_path, read, text):
    files = {
        "plain": text.encode(),
        "windows": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "mac": text.replace("\n", "\r").encode(),
        "packed.gz": gzip.compress(text.encode("utf-8-sig")),
    }
    for name, raw in files.items():
        (tmp_path / name).write_bytes(raw)
        assert contents(read(str(tmp_path / name))) == contents(read(tmp_path / "plain"))


@pytest.mark.parametrize(
    ("name", "raw", "message"),
    [
        ("a.bif", LAWN.replace("damp", "humidité").encode("latin-1"), "line 4: .* not UTF-8"),
        ("a.bif", LAWN.encode("utf-16"), "line 1: .* not UTF-8"),
        ("a.bif", gzip.compress(LAWN.encode()), r"suffix \.gz"),
        ("a.bif.gz", gzip.compress(LAWN.encode())[:-20], "Cannot read"),
        ("a.bif.gz", LAWN.encode(), "Cannot read"),
    ],
    ids=["latin-1", "utf-16", "no suffix", "cut short", "not gzip"],
)
def test_unreadable_bytes(tmp_path, name, raw, message):
    (tmp_path / name).write_bytes(raw)
    with pytest.raises(DataError, match=message):
        read_bif(tmp_path / name)


def test_a_path_that_is_no_file(tmp_path):
    for path in [tmp_path / "absent.bif", tmp_path, 0]:
        with pytest.raises(DataError):
            read_bif(path)


def test_the_size_limit_applies_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_BYTES", 10_000)
    (tmp_path / "a.gz").write_bytes(gzip.compress(b" " * 1_000_000))
    with pytest.raises(DataError, match="limit of 10,000 bytes"):
        read_uai(tmp_path / "a.gz")


@pytest.mark.long
@each_sample
@pytest.mark.filterwarnings("ignore::ppl.errors.DataWarning", "error::RuntimeWarning")
def test_a_damaged_file_gives_a_sound_network_or_an_error_with_a_line(tmp_path, read, text):
    rng, path, outcomes = random.Random(0), tmp_path / "damaged", set()
    for _ in range(1000):
        mutant = damaged(text, rng)
        path.write_text(mutant, encoding="utf-8")
        try:
            network = read(path)
        except DataError as error:
            assert 1 <= int(re.search(r"line (\d+):", str(error))[1]) <= mutant.count("\n") + 1
            assert len(str(error)) < 600
            outcomes.add("refused")
            continue
        sizes = {}
        for variable in network.variables:
            assert variable.table.shape[:-1] == tuple(sizes[name] for name in variable.parents)
            assert variable.table.min() >= 0
            assert np.allclose(variable.table.sum(axis=-1), 1)
            sizes[variable.name] = variable.table.shape[-1]
        for potential in network.potentials:
            assert potential.log_table.shape == tuple(sizes[name] for name in potential.scope)
            assert (potential.log_table < np.inf).all()
        outcomes.add("read")
    assert outcomes == {"read", "refused"}
