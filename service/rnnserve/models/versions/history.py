"""The rules of a model's history: which versions are kept, and where a rollback leads.

A rollback marks the versions that it leaves behind. Later rollbacks pass over those, so they
never return to a bad version unless it is named or uploaded again.
"""

from rnnserve.models.kinds import Outline, from_stored
from rnnserve.stores.cells import History, HistoryEntry, Inventory

KEPT_VERSIONS = 5


def of(inventory: Inventory) -> History:
    """The stored history, without the versions that were dropped, and with the current one."""
    record = inventory.record
    stored = {record.version, *inventory.versions}
    history = tuple(entry for entry in inventory.history if entry.version in stored)
    if record.version is None or entry_of(history, record.version):
        return history
    return *history, new_entry(record.version, from_stored(record.descriptor))


def new_entry(
    version: str,
    outline: Outline,
    created_at: float | None = None,
    *,
    key: str | None = None,
    file: str | None = None,
) -> HistoryEntry:
    return HistoryEntry(version, outline.weight_bytes, outline.held_bytes, created_at, key, file)


def entry_of(history: History, version: str) -> HistoryEntry | None:
    return next((entry for entry in history if entry.version == version), None)


def previous(history: History, current: str | None) -> str | None:
    """The version that a rollback makes current, unless it names one."""
    for entry in reversed(history):
        if entry.version != current and not entry.rolled_back:
            return entry.version
    return None


def after_release(inventory: Inventory, new: HistoryEntry | None) -> History:
    """`new` is None for a cell without weights. Storing the current version again is no news."""
    history = of(inventory)
    if new is None or new.version == inventory.record.version:
        return history
    others = (entry for entry in history if entry.version != new.version)
    return _trimmed((*others, new), new.version)


def after_rollback(inventory: Inventory, version: str, outline: Outline) -> History:
    history = of(inventory)
    if entry_of(history, version) is None:  # only its streams have kept it
        history = new_entry(version, outline), *history
    position = [entry.version for entry in history].index(version)
    target = history[position]._replace(rolled_back=False)
    later = (entry._replace(rolled_back=True) for entry in history[position + 1 :])
    return _trimmed((*history[:position], target, *later), version)


def _trimmed(history: History, current: str) -> History:
    """The oldest go, but never the last good one, however many bad ones have followed it."""
    needed = current, previous(history, current)
    others = [entry for entry in history if entry.version not in needed]
    dropped = others[: max(0, len(history) - KEPT_VERSIONS)]
    return tuple(entry for entry in history if entry not in dropped)
