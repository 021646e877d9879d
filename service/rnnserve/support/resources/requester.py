"""What the service needs to know of a request besides its message."""

import msgspec

from rnnserve.support.keys import Caller
from rnnserve.support.resources.budget import Reservation
from rnnserve.wire.encodings import Encoding


class Requester(msgspec.Struct):
    """A transport makes one for each request, and for each message on a WebSocket."""

    caller: Caller
    memory: Reservation
    encoding: Encoding  # of the reply, whose memory is reserved before the work begins
