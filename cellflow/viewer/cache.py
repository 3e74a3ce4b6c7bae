"""A thread-safe least-recently-used cache with a limit in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary


class MemoryCache:
    """Caches values that have an `nbytes` attribute. Concurrent misses of a key compute it once.

    The most recent value stays cached even if it exceeds `max_bytes`.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._byte_count = max_bytes, 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()
        self._key_locks: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()

    def get_or_compute[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        with self._lock:
            key_lock = self._key_locks.setdefault(key, threading.Lock())
        with key_lock:
            with self._lock:
                if key in self._entries:
                    self._entries.move_to_end(key)
                    return self._entries[key][0]
            value: Any = compute()
            with self._lock:
                self._entries[key] = value, value.nbytes
                self._byte_count += value.nbytes
                while self._byte_count > self._max_bytes and len(self._entries) > 1:
                    self._byte_count -= self._entries.popitem(last=False)[1][1]
            return value
