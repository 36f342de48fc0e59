"""The dense covariances of fields and series with a scale of 1, from their definitions."""

import numpy as np
from scipy import linalg, signal
from scipy.sparse import csgraph


def lattice(side):
    cell = np.arange(side**2).reshape(side, side)
    return np.column_stack([np.append(cell[:, :-1], cell[:-1]), np.append(cell[:, 1:], cell[1:])])


def adjacency(edges, size):
    matrix = np.zeros((size, size))
    matrix[tuple(np.transpose(edges))] = 1
    return np.maximum(matrix, matrix.T)


def icar(edges, size):
    neighbours, covariance = adjacency(edges, size), np.eye(size)
    count, parts = csgraph.connected_components(neighbours)
    for part in range(count):
        block = np.ix_(parts == part, parts == part)
        if neighbours[block].any():
            inverse = linalg.pinvh(csgraph.laplacian(neighbours[block]), rtol=1e-10)
            covariance[block] = inverse / np.exp(np.log(np.diag(inverse)).mean())
    return covariance


def car(edges, size, correlation):
    neighbours = adjacency(edges, size)
    return np.linalg.inv(np.diag(neighbours.sum(1).clip(1)) - correlation * neighbours)


def bym2(edges, size, share):
    return share * icar(edges, size) + (1 - share) * np.eye(size)


def autoregressive(coefficients, length):
    """From the series' response to one innovation."""
    response = signal.lfilter([1], np.append(1, np.negative(coefficients)), np.arange(2000) == 0)
    return linalg.toeplitz([response[: 2000 - lag] @ response[lag:] for lag in range(length)])
