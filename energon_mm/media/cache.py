"""A per-process cache for what the clips of one file share."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from energon_mm.core.media_file import MediaFile

# The size charged for an entry's key and objects, which also bounds the number of entries.
_ENTRY_OVERHEAD_BYTES = 4096


class LruCache[ValueT]:
    """Holds the most recently used values, up to `max_bytes` in total. `measure` returns the bytes of a value."""

    def __init__(self, max_bytes: int, measure: Callable[[ValueT], int]) -> None:
        self._free_bytes, self._measure = max_bytes, measure
        self._values = OrderedDict[Hashable, ValueT]()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def get(self, key: Hashable) -> ValueT | None:
        if (value := self._values.pop(key, None)) is not None:
            self._values[key] = value
        return value

    def put(self, key: Hashable, value: ValueT) -> None:
        if self._values.setdefault(key, value) is value:
            self._free_bytes -= self._measure(value) + _ENTRY_OVERHEAD_BYTES
        while self._free_bytes < 0 and self._values:
            self._free_bytes += self._measure(self._values.popitem(last=False)[1]) + _ENTRY_OVERHEAD_BYTES

    def get_or_compute(self, content: bytes | MediaFile, compute: Callable[[], ValueT]) -> ValueT:
        """Return the value for the file `content`. Bytes have no identity, so their value is always computed."""
        if isinstance(content, bytes):
            return compute()
        if (value := self.get(content.identity)) is None:
            self.put(content.identity, value := compute())
        return value
