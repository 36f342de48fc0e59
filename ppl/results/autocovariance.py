"""Autocovariances of many chains, by the method that is quickest for the number of lags."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MOST_DIRECT_LAGS = 48  # For more, a Fourier transform is quicker. It must be under 64.


def means_and_autocovariances(chains: np.ndarray, lags: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each chain's mean, and the chains' mean autocovariance at the first `lags` lags.

    `chains` has the axes (element, chain, draw), and holds floats or booleans.
    """
    if lags > MOST_DIRECT_LAGS:
        means, products = _by_fourier_transform(chains, lags)
    else:
        means, products = (_by_counting if chains.dtype == bool else _directly)(chains, lags)
    return means, products / chains[0].size


def _by_fourier_transform(chains: np.ndarray, lags: int) -> tuple[np.ndarray, np.ndarray]:
    means, size = chains.mean(2), 1 << (2 * chains.shape[2] - 1).bit_length()
    spectrum = np.fft.rfft(chains - means[..., None], size)
    return means, np.fft.irfft((spectrum.real**2 + spectrum.imag**2).sum(1), size)[:, :lags]


def _directly(chains: np.ndarray, lags: int) -> tuple[np.ndarray, np.ndarray]:
    means, length = chains.mean(2), chains.shape[2]
    # Zeros follow each chain, so that no product pairs its end with the next one's beginning.
    padded = np.empty((*means.shape, length + lags))
    np.subtract(chains, means[..., None], out=padded[..., :length])
    padded[..., length:] = 0
    joined = padded.reshape(len(chains), -1)
    shifted = sliding_window_view(joined, joined.shape[1] - lags + 1, axis=1)
    return means, np.vecdot(shifted[:, :1], shifted)


def _by_counting(chains: np.ndarray, lags: int) -> tuple[np.ndarray, np.ndarray]:
    """Count the pairs of true draws at each lag, 64 at a time, and then allow for the means."""
    length, packed = chains.shape[2], np.packbits(chains, axis=2, bitorder="little")
    words = np.zeros((*chains.shape[:2], length // 64 + 2), "<u8")  # The last word stays zero.
    words.view(np.uint8)[..., : packed.shape[2]] = packed
    joined, shifts = words.reshape(len(chains), 1, -1), np.arange(lags, dtype=np.uint64)[:, None]
    shifted = joined[..., :-1] >> shifts | joined[..., 1:] << (64 - shifts)
    pairs = np.bitwise_count(joined[..., :-1] & shifted).sum(2)
    totals = np.bitwise_count(words).sum(2, float)
    means = totals / length
    # At lag k, the first k and the last k draws each appear in one product, and the others in two.
    at_ends = chains[..., :lags].astype(float) + chains[..., ::-1][..., :lags]
    weighted = (means[:, None] @ at_ends)[:, 0]
    squares = np.vecdot(means, means)[:, None] * (length + np.arange(lags))
    return means, pairs + (weighted.cumsum(1) - weighted) - squares
