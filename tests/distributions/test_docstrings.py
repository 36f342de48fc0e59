"""The API reference describes every distribution, constraint, bijector and kernel."""

from docs import build_api, check_docstrings
from ppl.distributions import constraints


def test_docstrings_give_arguments_results_errors_and_an_example():
    ours = ("dist.", "constraints.", "bijectors.", "kernels.")
    assert {k: v for k, v in check_docstrings.gaps().items() if k.startswith(ours)} == {}


def test_the_reference_has_every_public_constraint():
    text = build_api.reference()
    is_shown = {
        x: f"- `{x}`: " in text or f"`constraints.{x}`" in text for x in constraints.__all__
    }
    assert [name for name, shown in is_shown.items() if not shown] == []
