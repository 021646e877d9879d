"""Makes a version current in the store. Spare versions give way to it."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from rnnserve.models.versions import history
from rnnserve.stores.base import Store
from rnnserve.stores.cells import CellRecord, History, Inventory, VersionKey
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem

log = logging.getLogger(__name__)


class _Spare(NamedTuple):
    """They sort in the order in which they are dropped."""

    is_previous: bool  # a rollback would lead to it
    created_at: float
    key: VersionKey
    weight_bytes: int


async def inventory_to_replace(store: Store, name: str) -> Inventory:
    """A model whose record is damaged is replaced as if there were none."""
    try:
        return await store.read_inventory(name) or Inventory.absent(name)
    except Problem as problem:
        if problem.code != "cell_damaged":
            raise
        return Inventory.absent(name)


async def make_current(
    store: Store,
    settings: Settings,
    earlier: Inventory,
    record: CellRecord,
    new_history: History,
    saved: bytes | None,
) -> bool:
    """False if the model is no longer as in `earlier`: read it again, and start over."""
    while True:
        try:
            if not await store.replace_cell(record, saved, new_history, expected=earlier):
                return False
            break
        except Problem as problem:
            if problem.code != "storage_full":
                raise
            if not await _free_space(store, record, len(saved or b"")):
                raise
    if settings.max_total_weight_bytes is not None:
        with suppress(Problem):  # the change has lasted, and the next one tries again
            await _keep_within(store, settings.max_total_weight_bytes)
    return True


async def _free_space(store: Store, wanted: CellRecord, nbytes: int) -> bool:
    """False if there is no spare left to drop."""
    spares = _spares(await store.list_inventories())
    spares = [spare for spare in spares if spare.key != (wanted.name, wanted.version)]
    if spares:
        await _drop(store, spares, nbytes, "the store is full")
    return bool(spares)


async def _keep_within(store: Store, limit: int) -> None:
    inventories = await store.list_inventories()
    total = sum(entry.weight_bytes for each in inventories for entry in history.of(each))
    if total > limit:
        await _drop(store, _spares(inventories), total - limit, "max_total_weight_bytes")


async def _drop(store: Store, spares: Sequence[_Spare], nbytes: int, cause: str) -> None:
    """Drop the first spare, and then as many more as it takes to free `nbytes`."""
    dropped = []
    for spare in spares:
        dropped.append(spare.key)
        nbytes -= spare.weight_bytes
        if nbytes <= 0:
            break
    await store.drop_spares(dropped)
    for name, version in dropped:
        fields = {"cell": name, "version": version, "cause": cause}
        log.warning("dropped a spare version", extra={"fields": fields})


def _spares(inventories: Sequence[Inventory]) -> list[_Spare]:
    spares = []
    for inventory in inventories:
        record = inventory.record
        entries = history.of(inventory)
        previous = history.previous(entries, record.version)
        for entry in entries:
            if inventory.role_of(entry.version) == "spare":
                key = record.name, entry.version
                is_previous = entry.version == previous
                spares.append(_Spare(is_previous, entry.created_at or 0, key, entry.weight_bytes))
    return sorted(spares)
