"""Taking a listing apart as it arrives. Held whole, its size would be the tenants' to choose."""

import re

# Everything up to the next brace outside a string. It stops short at a string that is not whole.
_UP_TO_BRACE = re.compile(rb'(?:[^"{}]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)
_IN_ARRAY = (b"[", b",")


class Splitter:
    """Cuts the objects out of a listing's array of items."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._scanned = 0
        self._depth = 0
        self._item_start: int | None = None

    def feed(self, chunk: bytes) -> list[bytes]:
        """The items that this chunk completes."""
        buffer = self._buffer
        items: list[bytes] = []
        buffer += chunk
        while True:
            match = _UP_TO_BRACE.match(buffer, self._scanned)
            at = self._scanned = match.end() if match else self._scanned
            del match  # it would keep the buffer from being resized
            brace = bytes(buffer[at : at + 1])
            if brace not in (b"{", b"}"):
                return items
            self._scanned += 1
            self._depth += 1 if brace == b"{" else -1
            if (brace, self._depth) == (b"{", 2) and buffer[:at].rstrip().endswith(_IN_ARRAY):
                self._item_start = at
            elif self._depth == 1 and (start := self._item_start) is not None:
                items.append(bytes(buffer[start : at + 1]))
                buffer[start : at + 1] = b"0"
                self._scanned, self._item_start = start + 1, None

    def rest(self) -> bytes:
        """The listing, with a 0 in the place of each item."""
        return bytes(self._buffer)
