"""What each step of a batch is to its stream: the next one, a repeat of the latest, or neither."""

from typing import NamedTuple

from rnnserve.stores.addresses import id_of
from rnnserve.stores.records import Header, has_epoch, peek
from rnnserve.streams import refusals
from rnnserve.streams.batching.batch import Batch
from rnnserve.wire.problems import Problem


class Repeat(NamedTuple):
    version: bytes


# The version on which the next step runs, as headers hold it. None if there is no such stream.
Verdict = bytes | Repeat | Problem | None


def verdicts(batch: Batch, now: float) -> list[Verdict]:
    found: list[Verdict] = []
    columns = batch.addresses, batch.headers, batch.epochs, batch.seqs, batch.digests
    for address, header, epoch, seq, digest in zip(*columns, strict=True):
        if header is None:
            found.append(None)
            continue
        latest, latest_digest, deadline, version = peek(header)
        if deadline <= now:
            found.append(refusals.expired(id_of(address)))
        elif epoch is not None and not has_epoch(header, epoch):
            found.append(refusals.wrong_epoch(id_of(address), Header.unpack(header)))
        elif seq == latest + 1 or isinstance(seq, str):
            found.append(version)
        elif seq == latest > 0 and digest == latest_digest:
            found.append(Repeat(version))
        else:
            found.append(refusals.wrong_seq(id_of(address), Header.unpack(header), seq))
    return found
