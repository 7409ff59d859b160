"""Compiled hashing of the levels of a category. The results are bit-identical to those of `hash_labels`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from steelyard.data.integer_levels import IntegerLevels
from steelyard.data.table import Array, hash_labels
from steelyard.data.threads import get_cpu_count, run_in_background
from steelyard.jit.arrays import as_kernel_array
from steelyard.jit.decorators import jitable, kernel
from steelyard.jit.simd import LANE_COUNT, load_vector, store_vector

_MIN_COMPILED_LABELS = 1 << 12
_MIN_TASK_LABELS = 1 << 14
_TILE_LABELS = 64
_BLOCK_BYTES = 128
_SEPARATOR, _MINUS_BYTE, _ZERO_BYTE = b"\0-0"
_MAX_INTEGER_BYTES = 21  # of 64 bits, with a separator

# The constants of BLAKE2b (RFC 7693), with an 8-byte digest and no key.
_PARAMETER_WORD = np.uint64(0x01010008)
_INITIAL_VECTOR = np.frombuffer(
    bytes.fromhex(
        "6a09e667f3bcc908 bb67ae8584caa73b 3c6ef372fe94f82b a54ff53a5f1d36f1 "
        "510e527fade682d1 9b05688c2b3e6c1f 1f83d9abfb41bd6b 5be0cd19137e2179"
    ),
    ">u8",
).astype(np.uint64)
_MESSAGE_SCHEDULE = np.array(
    [
        [int(digit, 16) for digit in permutation]
        for permutation in (
            *("0123456789abcdef", "ea489fd61c02b753", "b8c052fdae367194", "7931dcbe265a40f8", "905724afe1bc683d"),
            *("2c6a0b834d75fe19", "c51fed4a0763928b", "db7ec13950f4862a", "6fe9b308c2d714a5", "a2847615fb9e3cd0"),
        )
    ]
)


def hash_labels_compiled(labels: Sequence[str]) -> Array:
    """As `hash_labels`, which it calls if `labels` are few, or if one contains NUL or exceeds a block of BLAKE2b."""
    if len(labels) < _MIN_COMPILED_LABELS:
        return hash_labels(labels)
    if isinstance(labels, IntegerLevels):
        is_negative, magnitudes = labels.values < 0, labels.values.astype(np.uint64)
        text, starts = _format_integers(np.negative(magnitudes, out=magnitudes, where=is_negative), is_negative)
    else:
        text = np.frombuffer((chr(_SEPARATOR).join(labels) + chr(_SEPARATOR)).encode("utf-8", "replace"), np.uint8)
        starts = np.append(0, np.flatnonzero(text == _SEPARATOR) + 1)
        if len(starts) != len(labels) + 1 or np.diff(starts).max() > _BLOCK_BYTES + 1:
            return hash_labels(labels)
    text, hashes = as_kernel_array(text), np.zeros(len(starts), np.uint64)
    # The pool's other threads are waiting for these hashes, so they cannot take a part.
    step = max(_MIN_TASK_LABELS, len(labels) // get_cpu_count() + 1)
    tasks = [
        partial(_hash_single_blocks, text, starts[index : index + step + 1], hashes[index:])
        for index in range(0, len(labels), step)
    ]
    futures = list(map(run_in_background, tasks[1:]))
    tasks[0]()
    for future in futures:
        future.result()
    return hashes


@kernel
def _format_integers(magnitudes: Array, is_negative: Array) -> tuple[Array, Array]:
    """Return the decimal text of the integers, with a gap of one byte after each, and the start of each."""
    text, starts = np.empty(_MAX_INTEGER_BYTES * len(magnitudes), np.uint8), np.empty(len(magnitudes) + 1, np.intp)
    start, base = len(text), np.uint64(10)
    starts[-1] = start
    for index in range(len(magnitudes) - 1, -1, -1):  # from the last digit of the last integer
        magnitude, start = magnitudes[index], start - 1
        while True:
            text[start - 1], magnitude, start = _ZERO_BYTE + magnitude % base, magnitude // base, start - 1
            if not magnitude:
                break
        if is_negative[index]:
            text[start - 1], start = _MINUS_BYTE, start - 1
        starts[index] = start
    return text, starts


@jitable
def _rotate_right(word: Any, bit_count: int) -> Any:
    return (word >> np.uint64(bit_count)) ^ (word << np.uint64(64 - bit_count))


@jitable
def _mix_words(state: Array, rows: Any, message: Array, x: int, y: int) -> None:
    """The function G of BLAKE2b on four `rows` of `state` and rows `x` and `y` of `message`, for each label."""
    first, second, third, fourth = rows
    for label in range(0, _TILE_LABELS, LANE_COUNT):
        b = load_vector(state, second, label)
        a = load_vector(state, first, label) + load_vector(message, x, label) + b
        d = _rotate_right(load_vector(state, fourth, label) ^ a, 32)
        c = load_vector(state, third, label) + d
        b = _rotate_right(b ^ c, 24)
        a = a + load_vector(message, y, label) + b
        d = _rotate_right(d ^ a, 16)
        c = c + d
        store_vector(state, first, label, a)
        store_vector(state, second, label, _rotate_right(b ^ c, 63))
        store_vector(state, third, label, c)
        store_vector(state, fourth, label, d)


@kernel
def _hash_single_blocks(text: Array, starts: Array, hashes: Array) -> None:
    """Hash the labels that begin at `starts` in `text`. A tile has a column for each label, so the rounds vectorise."""
    state, message = np.empty((16, _TILE_LABELS), np.uint64), np.empty((16, _TILE_LABELS), np.uint64)
    first_word = _INITIAL_VECTOR[0] ^ _PARAMETER_WORD
    for tile_start in range(0, len(starts) - 1, _TILE_LABELS):
        label_count = min(_TILE_LABELS, len(starts) - 1 - tile_start)
        for word in range(16):
            initial = first_word if word == 0 else ~_INITIAL_VECTOR[6] if word == 14 else _INITIAL_VECTOR[word % 8]
            for label in range(_TILE_LABELS):
                state[word, label], message[word, label] = initial, 0
        for label in range(label_count):
            start, stop = starts[tile_start + label], starts[tile_start + label + 1] - 1
            state[12, label] ^= np.uint64(stop - start)
            for index in range(stop - start):
                message[index // 8, label] |= np.uint64(text[start + index]) << np.uint64(8 * (index % 8))
        for round_index in range(12):
            words = _MESSAGE_SCHEDULE[round_index % 10]
            for step in range(8):  # four columns of the 4×4 state, then four diagonals
                shift = step // 4
                b, c, d = 4 + (step + shift) % 4, 8 + (step + 2 * shift) % 4, 12 + (step + 3 * shift) % 4
                _mix_words(state, (step % 4, b, c, d), message, words[2 * step], words[2 * step + 1])
        for label in range(label_count):
            hashes[tile_start + label] = first_word ^ state[0, label] ^ state[8, label]
