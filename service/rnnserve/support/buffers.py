"""The budget that one worker's large bodies and unfinished WebSocket messages share."""


class Buffers:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._total = max_bytes, 0
        self._sizes: dict[object, int] = {}

    def hold(self, holder: object, size: int) -> bool:
        """Count `size` bytes in place of what it held, and say whether it may go on.

        Only others shut a holder out, so a file may be longer than the whole budget.
        """
        others = self._total - self._sizes.get(holder, 0)
        self._total, self._sizes[holder] = others + size, size
        return others < self._max_bytes

    def release(self, holder: object) -> None:
        self._total -= self._sizes.pop(holder, 0)
