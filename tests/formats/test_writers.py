"""Files as other libraries and the competitions write them."""

import numpy as np
import pytest

import ppl
from ppl.inference import exact

FIRST, SECOND = np.array([0.2, 0.8]), np.array([0.1, 0.3, 0.6])
CHILD = np.array([[0.1, 0.2, 0.3], [0.4, 0.45, 0.48]]) @ SECOND @ FIRST
PRIORS = "2\n  0.2 0.8 \n\n3\n  0.1 0.3 0.6 \n\n"
NAMED_SCOPES = "BAYES\n3\n2 3 2 \n3\n1 0   # a\n1 1   # b\n3 0 1 2   # c\n\n\n"
PYAGRUM = f"{NAMED_SCOPES}{PRIORS}12\n" + "".join(
    f"  {p} {1 - p:.2f} \n" for p in (0.1, 0.4, 0.2, 0.45, 0.3, 0.48)
)
STANDARD = "12\n.1 .9 .2 .8 .3 .7 .4 .6 .45 .55 .48 .52"
PGMPY = f"BAYES 3 2 3 2 3 1 0 1 1 3 1 0 2 {PRIORS}12 .1 .2 .3 .4 .45 .48 .9 .8 .7 .6 .55 .52"


@pytest.fixture
def written(tmp_path):
    def write(text):
        (tmp_path / "net").write_text(text)
        return tmp_path / "net"

    return write


@pytest.mark.parametrize(
    "text",
    [
        PYAGRUM,
        PYAGRUM.replace(" \n", "\n"),
        PGMPY,
        f"# A note\nBAYES 3 # variables\n2 3 2#states\n3 1 0 1 1 3 0 1 2 {PRIORS}{STANDARD} # end",
    ],
)
def test_each_writers_order_of_entries(written, text):
    assert exact.fit(ppl.read_uai(written(text))).probs("x2")[0] == pytest.approx(CHILD)


def test_a_doubtful_order_is_named_and_can_be_chosen(written):
    with pytest.warns(ppl.DataWarning, match="dialect='pyagrum' or dialect='standard'"):
        networks = [ppl.read_uai(written(NAMED_SCOPES + PRIORS + STANDARD))]
    networks += [ppl.read_uai(written(NAMED_SCOPES + PRIORS + STANDARD), dialect="standard")]
    networks += [ppl.read_uai(written(PYAGRUM.replace("\n  ", "\n")), dialect="pyagrum")]
    assert [exact.fit(x).probs("x2")[0] for x in networks] == pytest.approx([CHILD] * 3)


def test_comments_do_not_shift_the_line_of_an_error(written):
    with pytest.raises(ppl.DataError, match="line 3: the number of states of x1"):
        ppl.read_uai(written("# a b c d\nMARKOV 2 2 # e f\nx 0"))


@pytest.mark.parametrize("rows", [[0, 0, 0.2, 0.8], [0.9, 0, 0.2, 0], [0.99, 0, 1, 0]])
def test_evidence_that_is_folded_into_the_tables(written, rows):
    text = f"BAYES 2 2 2 2 1 0 2 0 1 2 0.3 0.7 4 {' '.join(map(str, rows))}"
    fit, joint = exact.fit(ppl.read_uai(written(text))), [[0.3], [0.7]] * np.reshape(rows, (2, 2))
    assert fit.log_evidence == pytest.approx(np.log(joint.sum()))
    assert fit.probs("x0") == pytest.approx(joint.sum(1) / joint.sum())
    assert fit.probs("x1") == pytest.approx(joint.sum(0) / joint.sum())


def test_bif_names_with_spaces(written):
    text = """
        variable air temp { type discrete [ 2 ] { very\xa0low, not so low }; }
        variable air { type discrete [ 2 ] { 0 to 5, 6 }; }
        variable wet lawn { type discrete [ 2 ] { yes no }; }
        probability ( air temp ) { table 0.2, 0.8 ; }
        probability ( air ) { table 0.5, 0.5 ; }
        probability ( wet lawn | air temp, air ) {
            ( very low, 0 to 5 ) 0.1, 0.9; ( not so low, 6 ) 0.3, 0.7; default 1, 0;
        }"""
    network = ppl.read_bif(written(text))
    assert network.states["air temp"] == ("very low", "not so low")
    fit = exact.fit(ppl.condition(network, {"air": "0 to 5"}))
    assert fit.probs("wet lawn") == pytest.approx([0.82, 0.18])
    with pytest.raises(ppl.DataError, match=r"line 3: .* double quotes"):
        ppl.read_bif(written(text.replace("0 to 5", "(0, 5]")))
    quoted = ppl.read_bif(written(text.replace("0 to 5", '"(0, 5]"')))
    assert quoted.states["air"] == ("(0, 5]", "6")
