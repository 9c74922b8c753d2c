"""Encrypt values under the file's redaction key."""

import base64
import hmac
import os
from functools import lru_cache
from typing import Any

_NONCE_BYTES = 12


def encrypt(key: bytes, data: bytes, bound_to: str) -> str:
    """It opens only together with `bound_to`."""
    nonce = os.urandom(_NONCE_BYTES)
    return base64.b64encode(nonce + _cipher(key).encrypt(nonce, data, bound_to.encode())).decode()


def decrypt(key: bytes, sealed: str, bound_to: str = "") -> bytes | None:
    """None if another key sealed it."""
    from cryptography.exceptions import InvalidTag

    try:
        data = base64.b64decode(sealed)
        nonce, rest = data[:_NONCE_BYTES], data[_NONCE_BYTES:]
        return bytes(_cipher(key).decrypt(nonce, rest, bound_to.encode()))
    except (InvalidTag, ValueError):
        return None


@lru_cache(maxsize=16)
def _cipher(key: bytes) -> Any:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    # Not by SHA-256, with which the same key makes the fingerprints that everyone can see.
    return AESGCM(hmac.digest(key, b"sealing", "sha3_256"))
