"""Incremental factorisation: a hash table that numbers distinct keys, a whole array at a time."""

import numpy as np

from steelyard.data.table import Array
from steelyard.execution.hashing import mix_bits

_EMPTY_SLOT = -1


class KeyIndex:
    """Assigns consecutive codes from 0 to distinct numeric keys, in linear time. A key never changes its code.

    It uses open addressing with linear probing. Each iteration advances every unresolved key by one slot.
    """

    def __init__(self, dtype: np.dtype[np.generic]) -> None:
        self._dtype = np.dtype(f"{dtype.kind}8") if dtype.kind in "uf" else np.dtype(np.int64)
        self._key_count = 0
        self._key_bits = np.empty(0, dtype=np.uint64)  # by code, followed by unused capacity
        self._slots = np.full(1, _EMPTY_SLOT)  # codes; the length is a power of two

    def __len__(self) -> int:
        return self._key_count

    @property
    def keys(self) -> Array:
        """The distinct keys, by code."""
        return self._key_bits[: self._key_count].view(self._dtype)

    def encode_keys(self, keys: Array) -> Array:
        """Return the code of each key, after inserting the keys that are new."""
        bits = np.add(keys, 0, dtype=self._dtype).view(np.uint64)  # The addition normalises -0.0 to 0.0.
        self._reserve_capacity(self._key_count + len(bits))
        positions = self._hash_to_positions(bits)
        codes = self._claim_slots(positions, bits)
        pending = np.flatnonzero(self._key_bits[codes] != bits)
        while len(pending):
            positions[pending] = probed = (positions[pending] + 1) & (len(self._slots) - 1)
            pending_bits = bits[pending]
            codes[pending] = found = self._claim_slots(probed, pending_bits)
            pending = pending[self._key_bits[found] != pending_bits]
        return codes

    def _hash_to_positions(self, bits: Array) -> Array:
        return np.asarray(mix_bits(bits).view(np.int64) & (len(self._slots) - 1))

    def _claim_slots(self, positions: Array, bits: Array) -> Array:
        """Return the code at each position, after inserting one of the keys that compete for each empty slot."""
        codes: Array = self._slots[positions]
        competitors = np.flatnonzero(codes == _EMPTY_SLOT)
        if len(competitors):
            empty_positions = positions[competitors]
            self._slots[empty_positions] = competitors
            winners = competitors[self._slots[empty_positions] == competitors]
            start, self._key_count = self._key_count, self._key_count + len(winners)
            self._slots[positions[winners]] = np.arange(start, self._key_count)
            self._key_bits[start : self._key_count] = bits[winners]
            codes[competitors] = self._slots[empty_positions]
        return codes

    def _reserve_capacity(self, key_count: int) -> None:
        """Rehash if `key_count` keys would fill more than half of the slots."""
        if key_count <= len(self._key_bits):
            return
        capacity = 1 << (key_count - 1).bit_length()
        bits = self._key_bits[: self._key_count]
        self._key_bits = np.empty(capacity, dtype=np.uint64)
        self._key_bits[: len(bits)] = bits
        self._slots = np.full(2 * capacity, _EMPTY_SLOT)
        codes, positions = np.arange(len(bits)), self._hash_to_positions(bits)
        while len(codes):
            is_empty = self._slots[positions] == _EMPTY_SLOT
            self._slots[positions[is_empty]] = codes[is_empty]
            is_pending = self._slots[positions] != codes
            codes, positions = codes[is_pending], (positions[is_pending] + 1) & (len(self._slots) - 1)


def find_key_indices(sorted_keys: Array, keys: Array) -> Array:
    """Return the index of each of `keys` in the non-empty `sorted_keys`, or -1 if it is absent."""
    indices: Array = np.searchsorted(sorted_keys, keys)
    indices[sorted_keys.take(indices, mode="clip") != keys] = -1
    return indices
