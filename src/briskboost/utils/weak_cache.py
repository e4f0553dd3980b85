"""Cache values derived from an immutable object for the lifetime of that object."""

import weakref
from collections.abc import Callable


class WeakIdCache[Value]:
    """Maps owners to values by identity, so copies, pickles and comparisons exclude the values.

    A value must not refer to its owner. There is no lock that a fork could leave held: racing
    threads each compute a value, and one is stored.
    """

    def __init__(self) -> None:
        self._values: dict[int, Value] = {}
        self.get_by_id: Callable[[int], Value | None] = self._values.get
        """Return the value for `id(owner)`, or None. It costs one dict lookup."""

    def put(self, owner: object, value: Value) -> Value:
        if id(owner) not in self._values:
            weakref.finalize(owner, self._values.pop, id(owner), None).atexit = False
        self._values[id(owner)] = value
        return value
