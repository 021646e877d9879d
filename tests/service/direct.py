"""Calls on a `Service` in this process, with no transport between."""

from rnnserve.support.keys import ANYONE
from rnnserve.support.resources.budget import Reservation
from rnnserve.support.resources.requester import Requester
from rnnserve.wire.encodings import MSGPACK


def requester(service, caller=ANYONE):
    return Requester(caller, Reservation(service.budget, caller.name), MSGPACK)
