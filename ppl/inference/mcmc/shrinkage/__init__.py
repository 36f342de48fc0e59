"""A sampler for linear and logistic regressions with global-local priors, such as the horseshoe."""
