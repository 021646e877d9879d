"""How keys share what is short. A key's name is the `owner` of all that it holds."""


def ceiling(limit: int, keys: int, wanted: int) -> int:
    """How much of `limit` may be in use once one of `keys` keys holds `wanted`.

    This is for what cannot be taken back, such as streams and memory. The last quarter is held
    back for the keys that are within an equal share.
    """
    if wanted * keys <= limit or keys <= 1:
        return limit
    return limit - limit // 4


class QueueShares:
    """The places in a queue. One key may take them all, and the others still get their shares.

    The queue then holds more than `limit` until the first key's surplus has been served.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._by_owner: dict[str, int] = {}
        self.total = 0

    def has_room_for(self, owner: str) -> bool:
        if self.total < self._limit or owner not in self._by_owner:
            return True
        return self._by_owner[owner] * len(self._by_owner) < self._limit

    def take(self, owner: str, places: int = 1) -> None:
        self.total += places
        self._by_owner[owner] = self._by_owner.get(owner, 0) + places

    def give_back(self, owner: str, places: int = 1) -> None:
        self.total -= places
        self._by_owner[owner] -= places
        if not self._by_owner[owner]:
            del self._by_owner[owner]
