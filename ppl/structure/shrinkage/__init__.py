"""Regressions with global-local shrinkage priors, such as the horseshoe, read off a traced model.

Their latents are of three kinds. The coefficients are normal given the others, and reach one
likelihood through a matrix of data. Each entry of a local latent changes only its own prior and the
prior variance of one coefficient. The few other latents are global.
"""

FEWEST_LOCALS = 3  # A site with fewer entries is treated as global.
MOST_GLOBALS = 12  # entries, each of which takes a Metropolis step of its own in every sweep
