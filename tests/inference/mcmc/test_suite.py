import numpy as np
import pytest

from benchmarks import posteriors, suite
from ppl.inference import mcmc

# About twice what each needs. NumPyro's figures are in docs/benchmarks.md.
MOST_GRADIENTS_PER_ESS = {"garch11": 25, "gp_poisson": 800, "lynx_hare": 20}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::ppl.ConvergenceWarning")  # a few divergences, in two of them
@pytest.mark.parametrize("name", posteriors.WITH_REFERENCE)
def test_default_nuts_matches_the_reference(name, reference_data):
    posteriordb = reference_data / "posteriordb"
    reference, costs = posteriors.reference_moments(name, posteriordb), []
    for seed in range(3):  # A run that meets a divergence starts again, at twice the cost.
        fit = mcmc.fit(*suite.load(name, posteriordb), seed=seed)
        mean_error, sd_error = posteriors.errors(fit.draws, reference)
        assert mean_error < 0.15 and sd_error < 0.15
        costs.append(fit.diagnostics["gradient_evaluations"] / fit.diagnostics["min_ess"])
    assert np.median(costs) < MOST_GRADIENTS_PER_ESS.get(name, 8)
