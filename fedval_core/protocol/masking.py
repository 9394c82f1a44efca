"""The masked sum.

Guarantees: with two or more sites, a site's counts and real numbers are indistinguishable from
random bytes to anyone who lacks one of its pair secrets. The masks cancel only in the sum over the
whole roster, for the same protocol version, run, terms, round and queries.

Assumes: run keys are fresh for each run and authentic, and a site masks one answer per round.

Still reveals: the sum, so any site's share to someone who knows all the others; and open answers,
which are not masked.

Counts travel modulo 2^32. Real numbers travel as 128-bit fixed point, in four 32-bit limbs.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedval_core.errors import ProtocolError
from fedval_core.protocol.messages import PROTOCOL
from fedval_core.protocol.queries import Array, Round, Sums, Travel

FRACTION_BITS = 56
_LIMBS = 2.0 ** (32 * np.arange(4) - FRACTION_BITS)


class UnsendableValueError(ProtocolError):
    """A sum is not finite, or could overflow when pooled. It is never clipped."""


class MasksDidNotCancelError(ProtocolError):
    """The sites did not all mask the same round with the same keys."""


class Masks:
    """One site's pair secrets for one run."""

    def __init__(
        self,
        *,
        run: str,
        site: str,
        private_key: bytes,
        run_keys: Mapping[str, bytes],
        terms: str = "",
    ) -> None:
        """`terms` is whatever else decides an answer. All sites must give the same."""
        own = X25519PrivateKey.from_private_bytes(private_key)
        self._run = f"{run} {hashlib.sha256(terms.encode()).hexdigest()}"
        # Of each pair, the site whose name sorts first adds the stream and the other subtracts it.
        self._secrets = [
            (1 if site < peer else -1, own.exchange(X25519PublicKey.from_public_bytes(key)))
            for peer, key in run_keys.items()
            if peer != site
        ]

    def mask(self, answer: Sums, round_: Round, *, number: int, round_text: str) -> bytes:
        """The bytes to send. `round_text` is the round as it arrived."""
        sites = len(self._secrets) + 1
        counts = np.append(_flatten(answer, round_, "count"), 1)
        reals = np.append(_flatten(answer, round_, "real"), 1)
        # NaN fails both comparisons.
        if not np.all((counts >= 0) & (counts < 2**32 // sites) & (counts == np.rint(counts))):
            raise UnsendableValueError("A count is too large to be pooled.")
        if not np.all(np.abs(reals) < 2.0 ** (126 - FRACTION_BITS) / sites):
            raise UnsendableValueError("A sum is not finite, or too large to be pooled.")
        words = np.concatenate([counts.astype(np.int64), _to_limbs(reals).ravel()])
        binding = hashlib.sha256(f"fedval {PROTOCOL} {self._run} {number}\n{round_text}".encode())
        zeros = bytes(4 * words.size)
        for sign, secret in self._secrets:
            key = HKDF(SHA256(), 32, None, binding.digest()).derive(secret)
            stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(zeros)
            (np.add if sign > 0 else np.subtract)(words, np.frombuffer(stream, "<u4"), out=words)
        _carry(words[counts.size :].reshape(-1, 4))
        opened = _flatten(answer, round_, "open")
        return words.astype("<u4").tobytes() + opened.astype("<f8").tobytes()


def answer_size(round_: Round) -> int:
    """Bytes in every site's answer to a round."""
    return 4 * _words(round_) + 8 * _numbers(round_, "open")


def unmask(payloads: Sequence[bytes], round_: Round) -> Sums:
    """Pool the answers of the whole roster, given in its order."""
    size, length, split = answer_size(round_), _words(round_), _numbers(round_, "count") + 1
    if any(len(payload) != size for payload in payloads):
        raise ProtocolError("An answer does not have the size that its round asks for.")
    words = np.zeros(length, np.int64)
    for payload in payloads:
        words += np.frombuffer(payload, "<u4", length)
    flat = {
        "count": (words[:split] & 0xFFFFFFFF).astype(float),
        "real": _from_limbs(words[split:].reshape(-1, 4)),
    }
    if any(values[-1] != len(payloads) for values in flat.values()):
        raise MasksDidNotCancelError("The sites' masks did not cancel.")
    flat["open"] = np.array([np.frombuffer(each, "<f8", offset=4 * length) for each in payloads])
    sums, taken = {}, dict.fromkeys(flat, 0)
    for name, query in round_.queries.items():
        values, start = flat[query.travel], taken[query.travel]
        taken[query.travel] = stop = start + math.prod(query.shape)
        sums[name] = values[..., start:stop].reshape(values.shape[:-1] + query.shape)
    return sums


def _numbers(round_: Round, travel: Travel) -> int:
    return sum(math.prod(q.shape) for q in round_.queries.values() if q.travel == travel)


def _words(round_: Round) -> int:
    # Each part ends in a check slot, which must add up to the number of sites.
    return _numbers(round_, "count") + 1 + 4 * (_numbers(round_, "real") + 1)


def _flatten(answer: Sums, round_: Round, travel: Travel) -> Array:
    parts = [
        np.reshape(answer[name], query.shape).ravel()
        for name, query in round_.queries.items()
        if query.travel == travel
    ]
    return np.concatenate([np.empty(0), *parts])


def _to_limbs(values: Array) -> Array:
    # Scaling by powers of two is exact, so only bits below 2^-56 are lost.
    limbs = np.floor(np.abs(values)[:, None] / _LIMBS) % 2.0**32
    return (np.sign(values)[:, None] * limbs).astype(np.int64)


def _carry(limbs: Array) -> None:
    for limb in range(3):
        limbs[:, limb + 1] += limbs[:, limb] >> 32
    limbs &= 0xFFFFFFFF


def _from_limbs(limbs: Array) -> Array:
    _carry(limbs)
    sign = np.where(limbs[:, 3] >= 2**31, -1, 1)
    limbs *= sign[:, None]
    _carry(limbs)
    return sign * (limbs * _LIMBS).sum(axis=1)
