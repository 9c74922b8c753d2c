"""Encrypt values with the host's redaction key, so that another process of that host gets them."""

import base64
import hmac
import os
from typing import Any

_NONCE_BYTES = 12


def encrypt(key: bytes, data: bytes) -> str:
    nonce = os.urandom(_NONCE_BYTES)
    return base64.b64encode(nonce + _cipher(key).encrypt(nonce, data, None)).decode()


def decrypt(key: bytes, sealed: str) -> bytes | None:
    """None if another key sealed it."""
    from cryptography.exceptions import InvalidTag

    try:
        data = base64.b64decode(sealed)
        return bytes(_cipher(key).decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], None))
    except (InvalidTag, ValueError):
        return None


def _cipher(key: bytes) -> Any:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    # Not by SHA-256, with which the same key makes the fingerprints that everyone can see.
    return AESGCM(hmac.digest(key, b"sealing", "sha3_256"))
