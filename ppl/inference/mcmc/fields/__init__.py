"""A sampler for models with a latent Gaussian field and a few hyperparameters.

It alternates two exact moves. The hyperparameters move by Metropolis-Hastings, with the field's
standard coordinates held (Knorr-Held & Rue, 2002). Those coordinates then move by Hamiltonian Monte
Carlo that solves their normal part exactly (Shahbaba et al., 2014).
"""
