"""Latent Gaussian fields: latents that are jointly normal given the others, the hyperparameters.

The field reaches each term of the log density either through a quadratic, or through linear
predictors. Its precision is derived from the traced program, as a sparse matrix whose entries are
functions of the hyperparameters.
"""
