"""Tells the MessagePack that is mostly tensors' bytes from that which is slow to decode.

One byte of a body can stand for a list of seventy, and a decoder takes no limit on those.
"""

_MOST_VALUES = 2**13  # that are looked at, which takes a millisecond or two
_LONGEST_TEXT = 2**10
_DATA_KEY = b"\xa4data"

# By a value's first byte, as the format's specification lists them.
_NUMBER_BYTES = {0xCA: 4, 0xCB: 8}  # floats
_NUMBER_BYTES |= {0xCC: 1, 0xCD: 2, 0xCE: 4, 0xCF: 8, 0xD0: 1, 0xD1: 2, 0xD2: 4, 0xD3: 8}
_TEXT_LENGTH_BYTES = {0xD9: 1, 0xDA: 2, 0xDB: 4}
_BINARY_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_LIST_LENGTH_BYTES = {0xDC: 2, 0xDD: 4}
_MAP_LENGTH_BYTES = {0xDE: 2, 0xDF: 4}
_LENGTH_BYTES = _TEXT_LENGTH_BYTES | _BINARY_LENGTH_BYTES | _LIST_LENGTH_BYTES | _MAP_LENGTH_BYTES
_CONSTANTS = 0xC0, 0xC2, 0xC3  # nil, false and true


def is_mostly_bytes(body: bytes, unseen_bytes: int) -> bool:
    """Whether all but its last `unseen_bytes` are a few short values, and tensors' data.

    The values of a list or a map follow its head, so one pass over the heads counts them all.
    """
    end = len(body) - unseen_bytes
    position = 0
    for _ in range(_MOST_VALUES):
        if position >= end:
            return True
        start = position
        marker = body[start]
        position += 1
        if marker < 0xA0 or marker >= 0xE0:  # a small integer, or a short list's or map's head
            continue
        if marker < 0xC0:  # a short text
            position += marker - 0xA0
        elif marker in _NUMBER_BYTES:
            position += _NUMBER_BYTES[marker]
        elif marker in _LENGTH_BYTES:
            position += _LENGTH_BYTES[marker]
            if marker in _LIST_LENGTH_BYTES or marker in _MAP_LENGTH_BYTES:
                continue
            length = int.from_bytes(body[start + 1 : position])
            is_data = marker in _BINARY_LENGTH_BYTES and body.endswith(_DATA_KEY, 0, start)
            if length > _LONGEST_TEXT and not is_data:
                return False
            position += length
        elif marker not in _CONSTANTS:  # an extension, which no message has
            return False
    return False
