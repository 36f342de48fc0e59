"""A derived conditional must differ from the model's own log joint by a constant."""

import numpy as np
import pytest

from benchmarks.random_conjugate import conditional_errors
from tests.structure.conjugacy.models import FAMILIES


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Missing values")
@pytest.mark.parametrize("model", FAMILIES, ids=lambda model: model.__name__)
def test_ordinary_models_get_their_exact_conditionals(model):
    plan, errors = conditional_errors(model)
    assert plan.refusals == {}
    assert ", ".join(node.family for node in plan.nodes) == FAMILIES[model]
    np.testing.assert_array_less(errors, 1e-9)
