"""One bit for each dimension of a vector. Vectors that are close differ in few of them."""

import hashlib
from functools import cache

import numpy as np
from numpy.typing import NDArray

from agentdb.models.vectors import Floats

Words = NDArray[np.uint64]


def signs_of(vectors: Floats, centre: Floats) -> Words:
    """A column of words for each vector.

    The vectors are centred and turned first, so that each bit splits them about evenly.
    """
    spectrum = np.fft.fft((vectors - centre) * _flips(len(centre)))
    bits = np.zeros((len(vectors), 8 * words_for(len(centre))), np.uint8)
    packed = np.packbits(spectrum.real > spectrum.imag, axis=1)  # the Hartley transform's signs
    bits[:, : packed.shape[1]] = packed
    return np.ascontiguousarray(bits.view("<u8").T)


def words_for(dimensions: int) -> int:
    return -(-dimensions // 64)


@cache
def _flips(dimensions: int) -> Floats:
    """They look random, and are the same on every machine."""
    noise = np.frombuffer(hashlib.shake_128(b"signs").digest(dimensions), np.uint8)
    return np.where(noise & 1, 1, -1).astype(np.float32)
