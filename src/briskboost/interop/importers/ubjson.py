"""Decode Universal Binary JSON (draft 12), XGBoost's default model format."""

from collections.abc import Callable
from typing import Any

import numpy as np

from briskboost.utils.dtypes import Array

_NUMERIC_DTYPES = {
    marker.encode(): np.dtype(f">{code}")
    for marker, code in zip("iUIlLdD", ("i1", "u1", "i2", "i4", "i8", "f4", "f8"), strict=True)
}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def loads(data: bytes) -> Any:
    """Decode the UBJSON document in `data`. Typed arrays are returned as NumPy arrays."""
    decoder = _UbjsonDecoder(data)
    document = decoder.read_value()
    if decoder.offset != len(data):
        raise ValueError(f"UBJSON ends at offset {decoder.offset}, but has {len(data)} bytes")
    return document


class _UbjsonDecoder:
    def __init__(self, data: bytes) -> None:
        self._data, self.offset = data, 0

    def read_value(self) -> Any:
        marker = self._read_bytes(1)
        if marker in _NUMERIC_DTYPES:
            return self._read_numbers(marker, 1).item()
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        if marker == b"S":
            return self._read_string()
        if marker == b"[" and self._consume_marker(b"$"):
            item_marker = self._read_bytes(1)
            if item_marker not in _NUMERIC_DTYPES or not self._consume_marker(b"#"):
                raise ValueError(
                    f"the UBJSON typed array at offset {self.offset} has an unknown type "
                    "or no length"
                )
            return self._read_numbers(item_marker, self._read_length())
        if marker == b"[":
            return self._read_items(self.read_value, b"]")
        if marker == b"{":
            return dict(self._read_items(lambda: (self._read_string(), self.read_value()), b"}"))
        raise ValueError(f"invalid UBJSON marker {marker!r} at offset {self.offset - 1}")

    def _read_items(self, read_item: Callable[[], Any], end_marker: bytes) -> list[Any]:
        if self._consume_marker(b"#"):
            return [read_item() for _ in range(self._read_length())]
        items = []
        while not self._consume_marker(end_marker):
            items.append(read_item())
        return items

    def _read_string(self) -> str:
        return self._read_bytes(self._read_length()).decode()

    def _read_length(self) -> int:
        length = self.read_value()
        if type(length) is not int or length < 0:
            raise ValueError(f"a UBJSON length must be a non-negative integer, got {length!r:.60}")
        return length

    def _read_numbers(self, marker: bytes, n_items: int) -> Array:
        dtype = _NUMERIC_DTYPES[marker]
        return np.frombuffer(self._read_bytes(n_items * dtype.itemsize), dtype)

    def _consume_marker(self, marker: bytes) -> bool:
        """Advance past `marker` if it is next, and return whether it was."""
        is_next = self._data.startswith(marker, self.offset)
        if is_next:
            self.offset += len(marker)
        return is_next

    def _read_bytes(self, n_bytes: int) -> bytes:
        start, self.offset = self.offset, self.offset + n_bytes
        if self.offset > len(self._data):
            raise ValueError(
                f"truncated UBJSON: expected {n_bytes} bytes at offset {start}, "
                f"but the input has {len(self._data)} bytes"
            )
        return self._data[start : self.offset]
