"""For tests of an approximation's own optimum, where that is rightly far from the posterior."""

import pytest

import ppl

_WORDS = "Do not trust this result of .*: the approximation is far from the posterior"

may_be_far_off = pytest.mark.filterwarnings("ignore:Do not trust this result of")


def far_off():
    return pytest.warns(ppl.ConvergenceWarning, match=_WORDS)
