"""The API reference describes every public name."""

from docs import build_api, check_docstrings
from ppl.distributions import constraints


def test_docstrings_give_arguments_results_errors_and_an_example():
    assert check_docstrings.gaps() == {}


def test_the_reference_has_every_public_constraint():
    text = build_api.reference()
    is_shown = {
        x: f"- `{x}`: " in text or f"`constraints.{x}`" in text for x in constraints.__all__
    }
    assert [name for name, shown in is_shown.items() if not shown] == []
