"""One bit for each dimension of a vector. Vectors that are close differ in few of them."""

import hashlib
from functools import cache

import numpy as np
from numpy.typing import NDArray

from agentdb.models.vectors import Floats

Signs = NDArray[np.uint8]  # a row of packed bits for each vector


def signs_of(vectors: Floats, centre: Floats) -> Signs:
    """The vectors are centred and turned first, so that each bit splits them about evenly."""
    spectrum = np.fft.fft((vectors - centre) * _flips(len(centre)))
    return np.packbits(spectrum.real > spectrum.imag, axis=1)  # the Hartley transform's signs


@cache
def _flips(dimensions: int) -> Floats:
    """They look random, and are the same on every machine."""
    noise = np.frombuffer(hashlib.shake_128(b"signs").digest(dimensions), np.uint8)
    return np.where(noise & 1, 1, -1).astype(np.float32)
