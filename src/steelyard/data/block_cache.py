"""An LRU cache of decoded blocks, so that later passes need not parse a file again. It can spill to disk."""

import os
import pickle
import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field

from steelyard.data.scratch import ScratchFile
from steelyard.data.table import Block

_MAX_MEMORY_BYTES = 300 << 20
_MAX_ENTRIES = 8
_BYTES_PER_STRING = 70


@dataclass
class CacheEntry:
    """The blocks of one table for one request, keyed by the start of their part."""

    in_memory: dict[int, list[Block]] = field(default_factory=dict)
    spilled: dict[int, tuple[int, int]] = field(default_factory=dict)  # byte ranges in `scratch`
    scratch: ScratchFile = field(default_factory=ScratchFile)
    memory_bytes: int = 0


class BlockCache:
    """Each process, including each worker of a cluster, has one instance that all its tables share."""

    def __init__(self) -> None:
        self.max_memory_bytes = _MAX_MEMORY_BYTES
        self.reset()

    def reset(self) -> None:
        # Reentrant because the garbage collector can call `evict` in a thread that already holds the lock.
        self._lock = threading.RLock()
        self._entries: OrderedDict[str, CacheEntry] = OrderedDict()

    def create_key(self, owner: object) -> str:
        """Return a unique key whose entry is evicted when `owner` is garbage collected."""
        key = os.urandom(16).hex()
        weakref.finalize(owner, self.evict, key)
        return key

    def get(self, key: str, start: int) -> list[Block] | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
        if start in entry.spilled:
            blocks: list[Block] = pickle.loads(entry.scratch.read(*entry.spilled[start]))
            return blocks
        return entry.in_memory.get(start)

    def put(self, key: str, start: int, blocks: list[Block], *, in_memory: bool, on_disk: bool) -> None:
        """Store `blocks` in memory if `in_memory` and they fit, otherwise on disk if `on_disk`."""
        byte_count = _estimate_bytes(blocks)
        with self._lock:
            entry = self._entries[key] = self._entries.get(key) or CacheEntry()
            for older_key in list(self._entries)[:-1]:
                needs_memory = in_memory and not self._has_capacity(byte_count)
                if older_key != key and (needs_memory or len(self._entries) > _MAX_ENTRIES):
                    self.evict(older_key)
            if in_memory and self._has_capacity(byte_count):
                entry.in_memory[start] = blocks
                entry.memory_bytes += byte_count
                return
        if on_disk:
            entry.spilled[start] = entry.scratch.append(pickle.dumps(blocks, protocol=5))

    def pop(self, key: str, start: int) -> list[Block] | None:
        """Remove and return blocks that are in memory."""
        with self._lock:
            entry = self._entries.get(key)
            if entry is None or start not in entry.in_memory:
                return None
            blocks = entry.in_memory.pop(start)
            entry.memory_bytes -= _estimate_bytes(blocks)
            return blocks

    def evict(self, key: str) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def _has_capacity(self, byte_count: int) -> bool:
        entries = list(self._entries.values())  # a copy, because a finalizer can evict during iteration
        return sum(entry.memory_bytes for entry in entries) + byte_count <= self.max_memory_bytes


def _estimate_bytes(blocks: list[Block]) -> int:
    byte_count = 0
    for block in blocks:
        value_count = len(block) * (len(block.numbers) + len(block.labels))
        string_count = sum(len(labels.levels) for labels in block.labels.values()) + len(block) * len(block.literals)
        byte_count += 8 * value_count + _BYTES_PER_STRING * string_count
    return byte_count


block_cache = BlockCache()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=block_cache.reset)
