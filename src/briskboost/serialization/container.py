"""A versioned, checksummed container of JSON and arrays. docs/file-format.md specifies it."""

import dataclasses
import hashlib
import itertools
import json
import math
import re
import struct
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from briskboost.utils.atomic_write import write_atomically
from briskboost.utils.dtypes import Array

MAGIC = b"\x89BRISK\r\n"
VERSION = 3
_HEADER = struct.Struct("<8sQQ")  # The magic, the version and the length of the JSON.
_CHECKSUM_BYTES = 32
_ARRAY_DTYPES = re.compile(r"\|[biu]1|<[iuf][248]|<U[1-9]\d{0,8}|<[Mm]8\[\w{1,2}\]")
_JSON_SCALAR_TYPES = frozenset({type(None), bool, int, float, str})
_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
# A list of identical records with one numeric field. Strings cannot match: quotes are escaped.
_REPEATED_RECORDS = re.compile(rb'\[(\{"record":"\w+","fields":\[[\d.]+\]\})(?:,\1)++\]')


class RecordFormat(NamedTuple):
    """How a file stores instances of a class, independently of the class's Python names."""

    name: str
    attributes: tuple[str, ...]
    """The constructor's positional arguments. The file stores their values only."""

    @classmethod
    def from_dataclass(cls, name: str, record_type: Any, n_fields: int) -> "RecordFormat":
        return cls(name, tuple(field.name for field in dataclasses.fields(record_type)[:n_fields]))


RecordFormats = Mapping[type, RecordFormat]
"""The format of each class that a file may contain."""

CONTENT_ERRORS = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError
"""The exceptions that data of the wrong shape or type can cause."""


class ModelFileError(ValueError):
    """Raised when a file is not a model that this version of briskboost can load.

    The file may be truncated, corrupted, inconsistent, or of a newer format version.
    """


def write_container(path: Path, content: Any, formats: RecordFormats) -> None:
    """Write `content` to `path` atomically."""
    arrays: list[Any] = []
    text = _pack(content, arrays, formats).encode()
    parts = [_HEADER.pack(MAGIC, VERSION, len(text)), text, *arrays]
    checksum = hashlib.sha256()
    for part in parts:
        checksum.update(part)
    write_atomically(path, [*parts, checksum.digest()])


def read_container(path: Path, formats: RecordFormats, build: Callable[[Any], Any]) -> Any:
    """Return `build(content)` for the file at `path`. `build` must raise on invalid content."""
    with path.open("rb", buffering=0) as file:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(MAGIC):
            raise ModelFileError(f"{path} is not a briskboost model file, or is truncated.")
        _, version, json_size = _HEADER.unpack(header)
        if not 1 <= version <= VERSION:
            raise ModelFileError(
                f"{path} has format version {version}, and this briskboost reads versions "
                f"1 to {VERSION}. If a newer briskboost saved it, upgrade."
            )
        payload = memoryview(file.read())
    body, checksum = payload[:-_CHECKSUM_BYTES], hashlib.sha256(header)
    checksum.update(body)
    if checksum.digest() != payload[-_CHECKSUM_BYTES:]:
        raise ModelFileError(f"{path} is truncated or was changed: its checksum is wrong.")
    try:
        unpacker = _Unpacker(body[json_size:], formats)
        content = unpacker.parse(body[:json_size])
        if len(unpacker.array_bytes):
            raise ValueError("the file has trailing bytes after its last array")
        return build(content)
    except CONTENT_ERRORS as error:  # A valid checksum can be forged for any content.
        raise ModelFileError(f"{path} does not hold a valid model: {error!r}") from error


def _pack(value: Any, arrays: list[Array], formats: RecordFormats) -> str:
    """Return `value` as JSON, and append the bytes of its arrays to `arrays`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (str, int, float)):
        return _encode_json(value)
    if isinstance(value, (list, tuple, range)):
        return _pack_list(list(value), arrays, formats)
    if isinstance(value, dict):
        if _JSON_SCALAR_TYPES.issuperset(map(type, itertools.chain(value, value.values()))):
            return _encode_json({"dict": list(value.items())})
        pairs = (",".join(_pack(item, arrays, formats) for item in pair) for pair in value.items())
        return '{"dict":[[' + "],[".join(pairs) + "]]}"
    if type(value) in formats:
        record_name, attributes = formats[type(value)]
        fields = _pack([getattr(value, name) for name in attributes], arrays, formats)
        return f'{{"record":"{record_name}","fields":{fields}}}'
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind in "OT":
            return f'{{"objects":{_pack(array.tolist(), arrays, formats)}}}'
        array = array.astype(array.dtype.newbyteorder("<"), copy=False)
        if _ARRAY_DTYPES.fullmatch(array.dtype.str):
            arrays.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
            shape = ",".join(map(str, array.shape))
            return f'{{"array":"{array.dtype.str}","shape":[{shape}]}}'
    raise TypeError(f"A model file holds only plain data, and so cannot hold {value!r:.80}.")


def _pack_list(items: list[Any], arrays: list[Array], formats: RecordFormats) -> str:
    """Pack `items`, with fast paths for scalars (categories) and one repeated object (encoders)."""
    if _JSON_SCALAR_TYPES.issuperset(map(type, items)):
        return _encode_json(items)
    packed: list[str] = []
    for _, run in itertools.groupby(items, id):
        item, *repeats = run
        n_arrays = len(arrays)
        packed += [_pack(item, arrays, formats)] * (1 + len(repeats))
        arrays += arrays[n_arrays:] * len(repeats)
    return f"[{','.join(packed)}]"


class _Unpacker:
    """Decodes the JSON, consuming each array from the start of `array_bytes`."""

    def __init__(self, array_bytes: memoryview, formats: RecordFormats) -> None:
        self.array_bytes = array_bytes
        self._classes = {record.name: cls for cls, record in formats.items()}
        self._record_cache: dict[Any, Any] = {}
        self._repeat_counts: dict[str, int] = {}

    def parse(self, text: memoryview) -> Any:
        return json.loads(
            _REPEATED_RECORDS.sub(self._compress_repeats, text), object_hook=self._unpack
        )

    def _compress_repeats(self, repeats: re.Match[bytes]) -> bytes:
        """Run-length encode a numeric table's encoders, which parse more slowly than its trees."""
        start, stop = repeats.span()
        self._repeat_counts[str(start)] = (stop - start) // (len(repeats[1]) + 1)
        return b'{"repeat":%s,"at":"%d"}' % (repeats[1], start)

    def _unpack(self, packed: dict[str, Any]) -> Any:
        """Return the value that a JSON object encodes. Nested objects are already unpacked."""
        get = packed.get  # `match` would take five times as long, for each column.
        if (name := get("record")) in self._classes and type(fields := get("fields")) is list:
            return self._unpack_record(name, fields)
        if type(shape := get("shape")) is list and _ARRAY_DTYPES.fullmatch(packed["array"]):
            return self._read_array(np.dtype(packed["array"]), shape)
        if type(pairs := get("dict")) is list:
            return dict(pairs)
        if type(items := get("objects")) is list:
            return np.fromiter(items, object)
        if get("at") in self._repeat_counts:
            return [packed["repeat"]] * self._repeat_counts.pop(packed["at"])
        raise ValueError(f"{packed!r:.80} is unknown; a newer briskboost may know it")

    def _unpack_record(self, name: Any, fields: list[Any]) -> Any:
        """Construct a record. Those with one float field are cached: wide tables repeat them."""
        if len(fields) != 1 or type(fields[0]) is not float:
            return self._classes[name](*fields)
        if (key := (name, fields[0])) not in self._record_cache:
            self._record_cache[key] = self._classes[name](*fields)
        return self._record_cache[key]

    def _read_array(self, dtype: np.dtype[Any], shape: list[int]) -> Array:
        """Read the next array. No byte is read twice, so the file size bounds the memory used."""
        if len(shape) > 4 or not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError(f"an array has the invalid shape {shape!r:.80}")
        n_bytes = math.prod(shape) * dtype.itemsize
        if n_bytes > len(self.array_bytes):
            raise ValueError("an array is larger than the file")
        data, self.array_bytes = self.array_bytes[:n_bytes], self.array_bytes[n_bytes:]
        if dtype.kind == "U" and np.frombuffer(data, "<u4").max(initial=0) > sys.maxunicode:
            raise ValueError("a string array contains an invalid Unicode code point")
        return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="))
