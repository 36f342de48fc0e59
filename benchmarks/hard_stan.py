"""Compiles the programs in `stan/`, which are the models of `hard`, and arranges their data."""

import logging
import os
from pathlib import Path

from benchmarks.hard_data import icar_variance

_INDICES = "person", "item", "subject", "group", "left", "right", "levels"


def why_unavailable():
    """The reason that Stan cannot be run here, or None."""
    if "CMDSTAN" not in os.environ:
        return "the variable CMDSTAN does not name an installation of CmdStan"
    return None


def compiled(name, folder):
    """The model, which is compiled in the folder unless the same program already was."""
    import cmdstanpy

    cmdstanpy.utils.get_logger().setLevel(logging.ERROR)
    source, copy = Path(__file__).parent / "stan" / f"{name}.stan", Path(folder, f"{name}.stan")
    if not copy.exists() or copy.read_text() != source.read_text():
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(source.read_text())
    # CmdStan's own switch for the range checks would rebuild a part of the installation.
    flags = {"CPPFLAGS_OPTIM": "-DSTAN_NO_RANGE_CHECKS"}
    return cmdstanpy.CmdStanModel(copy, stanc_options={"O1": True}, cpp_options=flags)


def arguments(data):
    """The data of a model in `hard`, with their sizes and with indices that count from 1."""
    given = {key: value + 1 if key in _INDICES else value for key, value in data.items()}
    given["N"] = len(data["y"])
    if "X" in data:
        given["K"] = data["X"].shape[1]
    if "left" in data:
        given["edges"] = len(data["left"])
        given["icar_variance"] = icar_variance(data["left"], data["right"])
    return given


def longest_chain(fit):
    """The seconds of warm-up and sampling by Stan's own clock, if all chains run at once."""
    ends = (Path(path).read_text().rpartition(" seconds (Total)")[0] for path in fit.csv_files)
    return max(float(text.rpartition(" ")[2]) for text in ends)
