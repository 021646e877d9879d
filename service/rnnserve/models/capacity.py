"""Whether a server has room for a model."""

import math
from collections.abc import Sequence
from functools import lru_cache

import rnncell
from rnnserve.stores.base import CellRecord
from rnnserve.support.resources.budget import weights_limit
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem

_FORMS_KEPT = 2  # a worker keeps weights as they were given, and packed for the kernels


def check_servable(descriptor: rnncell.Descriptor, settings: Settings) -> None:
    size = weight_bytes(descriptor)
    if size > settings.max_weight_bytes:
        raise exceeded(f"this cell's weights take {size} bytes", "max_weight_bytes", settings)
    rnncell.Cell(descriptor, device=settings.device)  # refuses what the device does not run


def check_room(
    record: CellRecord,
    stored: Sequence[CellRecord],
    retired: Sequence[int],
    settings: Settings,
) -> None:
    """`record` may replace a stored cell. `retired` are the sizes of the older versions kept."""
    cells = [record, *(cell for cell in stored if cell.name != record.name)]
    if len(cells) > max(settings.max_cells, len(stored)):
        raise exceeded(f"there are {len(stored)} cells already", "max_cells", settings)
    if record.version is None:
        return
    total = sum(retired) + sum(_stored_bytes(cell.descriptor) for cell in cells if cell.version)
    if settings.max_total_weight_bytes is not None and total > settings.max_total_weight_bytes:
        raise exceeded(f"all weights would take {total} bytes", "max_total_weight_bytes", settings)
    room = weights_limit(settings.memory_budget())
    if _FORMS_KEPT * total > room:
        raise Problem(
            "limit_exceeded",
            f"all weights would take {_FORMS_KEPT * total} bytes of each worker's memory, "
            f"which has {room} for them (max_memory_bytes)",
        )


def exceeded(fact: str, setting: str, settings: Settings) -> Problem:
    limit = getattr(settings, setting)
    return Problem("limit_exceeded", f"{fact}; the limit ({setting}) is {limit}")


def weight_bytes(descriptor: rnncell.Descriptor) -> int:
    """In float32."""
    return 4 * sum(map(math.prod, rnncell.weight_shapes(descriptor).values()))


@lru_cache(maxsize=1024)
def _stored_bytes(descriptor: str) -> int:
    return weight_bytes(rnncell.Descriptor.model_validate_json(descriptor))
