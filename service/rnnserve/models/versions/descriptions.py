"""What callers and the log are told of a model and its versions."""

import logging
from typing import cast

from rnnserve.models.kinds import Outline, from_stored
from rnnserve.models.versions import history
from rnnserve.stores.cells import CellRecord, HistoryEntry, Inventory
from rnnserve.wire.replies import CellInfo, VersionInfo

log = logging.getLogger(__name__)

_MOST_NAMED = 8  # tensors in one warning


def describe(inventory: Inventory, outline: Outline) -> CellInfo:
    record = inventory.record
    entries = history.of(inventory)
    info = {
        "name": record.name,
        **outline.described(),
        "version": record.version,
        "versions": inventory.versions,
        "previous": history.previous(entries, record.version),
        "history": [_version_info(inventory, entry) for entry in reversed(entries)],
    }
    return cast(CellInfo, info)


def _version_info(inventory: Inventory, entry: HistoryEntry) -> VersionInfo:
    return {
        "version": entry.version,
        "created_at": entry.created_at,
        "key": entry.key,
        "file": entry.file,
        "weight_bytes": entry.weight_bytes,
        "current": entry.version == inventory.record.version,
        "rolled_back": entry.rolled_back,
        "in_use": entry.version in inventory.in_use,
    }


def report_release(earlier: Inventory, record: CellRecord, key: str | None = None) -> str | None:
    """Log that the record was stored. Returns a warning if the model's signature has changed."""
    fields = {"cell": record.name, "version": record.version}
    if record.version != earlier.record.version:
        origin = {"replaces": earlier.record.version, "caller": key or None}
        log.info("made a version current", extra={"fields": fields | origin})
    if earlier.is_absent or earlier.record.descriptor == record.descriptor:
        return None
    before = from_stored(earlier.record.descriptor)
    warning = _signature_warning(before, from_stored(record.descriptor))
    if warning:
        log.warning("%s", warning, extra={"fields": fields})
    return warning


def _signature_warning(earlier: Outline, later: Outline) -> str | None:
    before = _signature_texts(earlier)
    after = _signature_texts(later)
    changes = [
        f"{part} was {before.get(part, 'absent')} and is {after.get(part, 'absent')}"
        for part in before | after
        if before.get(part) != after.get(part)
    ]
    if not changes:
        return None
    if len(changes) > _MOST_NAMED:
        changes[_MOST_NAMED:] = [f"and {len(changes) - _MOST_NAMED} more"]
    return f"the signature has changed, so callers may have to change too: {'; '.join(changes)}"


def _signature_texts(outline: Outline) -> dict[str, str]:
    signature = outline.signature
    texts = {}
    for role, specs in ("input", signature.inputs), ("output", signature.outputs):
        for name, spec in specs.items():
            optional = "optional " if spec.is_optional else ""
            texts[f"{role} {name}"] = f"{optional}{spec.dtype} ({', '.join(map(str, spec.shape))})"
    for name, output in signature.states.items():
        texts[f"the source of state {name}"] = output
    texts["the main input"] = signature.main_input
    texts["the main output"] = signature.main_output
    return texts
