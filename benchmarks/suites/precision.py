"""The speed of the narrow types, beside the peers' narrow types and their float32."""

from collections.abc import Iterator

import rnncell
from benchmarks import machine, shapes
from benchmarks.contenders import PEERS, float32_peers, onnx_runtime, openvino, ours, pytorch
from benchmarks.contenders.settings import labelled
from benchmarks.options import Options, on_threads
from benchmarks.problem import Problem
from benchmarks.shapes import Shape
from benchmarks.suites.forward import lead
from benchmarks.table import Row, Table, microseconds
from benchmarks.timing import check_agreement, race

NARROW_TYPES = ("bfloat16", "int16", "int8", "float16")
SAME_TYPE, PEERS_FLOAT32, OUR_FLOAT32 = "lead in this type", "over peers' float32", "over our own"


def precision(options: Options) -> Iterator[Table]:
    cases = options.select(shapes.PRECISION)
    wide = {str(shape) for shape in cases if shape.hidden_size >= 256}
    cache = machine.cache_bytes(2)
    uncached = {str(s) for s in cases if s.batch == 1 and 4 * s.weight_count > cache}
    for threads in options.threads:
        times = {shape: _race(shape, threads, options) for shape in cases}
        for dtype in NARROW_TYPES:
            rows = [_row(shape, dtype, seconds) for shape, seconds in times.items()]
            table = Table(on_threads(dtype, threads), rows)
            table.summarize(SAME_TYPE)
            table.summarize(PEERS_FLOAT32, "K ≥ 256", lambda row: row["shape"] in wide)
            table.summarize(OUR_FLOAT32, "N = 1 beyond L2", lambda row: row["shape"] in uncached)
            yield table
    yield Table("Memory of the packed weights", [_memory(shape) for shape in cases])


def _race(shape: Shape, threads: int, options: Options) -> dict[str, float]:
    problem = Problem.random(shape)
    contenders = [
        *(ours.forward(problem, threads, dtype) for dtype in ("float32", *NARROW_TYPES)),
        *float32_peers(problem, threads),
        *pytorch.forward(problem, threads, "bfloat16"),
        *openvino.forward(problem, threads, "bfloat16"),
        *(onnx_runtime.forward(problem, threads, "int8") if shape.kind == "lstm" else ()),
    ]
    check_agreement(contenders)
    return race(shape, contenders, options.seconds)


def _row(shape: Shape, dtype: str, seconds: dict[str, float]) -> Row:
    name = labelled(ours.NAME, dtype)
    narrow = {
        library: seconds[labelled(library, dtype)]
        for library in (ours.NAME, *PEERS)
        if labelled(library, dtype) in seconds
    }
    return {
        "shape": str(shape),
        **microseconds(narrow),
        **({SAME_TYPE: lead(narrow)} if len(narrow) > 1 else {}),
        PEERS_FLOAT32: lead(seconds, name),
        OUR_FLOAT32: seconds[ours.NAME] / seconds[name],
    }


def _memory(shape: Shape) -> Row:
    sizes = {
        f"{dtype} KiB": rnncell.Cell(shape.descriptor.replace(dtype=dtype)).packed_nbytes / 1024
        for dtype in ("float32", *NARROW_TYPES)
    }
    return {"shape": str(shape), **sizes}
