"""Whether a server has room for a model."""

from collections.abc import Sequence

from rnnserve.models.kinds import Outline, from_stored
from rnnserve.stores.cells import CellRecord
from rnnserve.support.resources.budget import weights_limit
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem


def check_servable(outline: Outline, settings: Settings) -> None:
    size = outline.weight_bytes
    if size > settings.max_weight_bytes:
        fact = f"this {outline.type}'s weights take {size} bytes"
        raise exceeded(fact, "max_weight_bytes", settings)
    outline.check_device(settings.device)


def check_room(
    record: CellRecord,
    stored: Sequence[CellRecord],
    retired: Sequence[Outline],
    settings: Settings,
) -> None:
    """`record` may replace a stored model. `retired` are the older versions that streams keep.

    Spare versions do not count, since they give way.
    """
    cells = [record, *(cell for cell in stored if cell.name != record.name)]
    if len(cells) > max(settings.max_cells, len(stored)):
        raise exceeded(f"there are {len(stored)} cells already", "max_cells", settings)
    if record.version is None:
        return
    outlines = [*retired, *(from_stored(cell.descriptor) for cell in cells if cell.version)]
    total = sum(outline.weight_bytes for outline in outlines)
    if settings.max_total_weight_bytes is not None and total > settings.max_total_weight_bytes:
        raise exceeded(f"all weights would take {total} bytes", "max_total_weight_bytes", settings)
    held = sum(outline.held_bytes for outline in outlines)
    room = weights_limit(settings.memory_budget())
    if held > room:
        raise Problem(
            "limit_exceeded",
            f"all weights would take {held} bytes of each worker's memory, "
            f"which has {room} for them (max_memory_bytes)",
        )


def exceeded(fact: str, setting: str, settings: Settings) -> Problem:
    limit = getattr(settings, setting)
    return Problem("limit_exceeded", f"{fact}; the limit ({setting}) is {limit}")
