"""The speed of the narrow types, beside the peers' narrow types and their float32."""

from collections.abc import Iterator
from functools import partial

import rnncell
from benchmarks import machine, shapes
from benchmarks.contenders import PEERS, avx2, float32_peers, onnx_runtime, openvino, ours, pytorch
from benchmarks.contenders.settings import labelled
from benchmarks.options import Options, on_threads
from benchmarks.problem import Problem
from benchmarks.shapes import Shape
from benchmarks.suites.forward import lead
from benchmarks.table import Row, Table, microseconds
from benchmarks.timing import check_agreement, race

NARROW_TYPES = ("bfloat16", "int16", "int8", "float16")
SAME_TYPE, PEERS_FLOAT32, OUR_FLOAT32 = "lead in this type", "over peers' float32", "over our own"
LARGE = "K ≥ 256 and N ≥ 16"


def precision(options: Options) -> Iterator[Table]:
    cases = options.select(shapes.PRECISION)
    wide = [shape for shape in cases if shape.hidden_size >= 256]
    large = [shape for shape in cases if shape.hidden_size >= 256 and shape.batch >= 16]
    cache = machine.cache_bytes(2)
    uncached = [shape for shape in cases if shape.batch == 1 and 4 * shape.weight_count > cache]
    for threads in options.threads:
        times = {shape: _race(shape, threads, options) for shape in cases}
        for dtype in NARROW_TYPES:
            rows = [_row(shape, dtype, seconds) for shape, seconds in times.items()]
            table = Table(on_threads(dtype, threads), rows)
            table.summarize(SAME_TYPE)
            table.summarize(PEERS_FLOAT32, "K ≥ 256", partial(_is_among, wide))
            table.summarize(PEERS_FLOAT32, LARGE, partial(_is_among, large))
            table.summarize(OUR_FLOAT32, "N = 1 beyond L2", partial(_is_among, uncached))
            yield table
    if cases and machine.has("avx2", "fma", "f16c"):
        table = Table("int16 with only AVX2, 1 thread", _avx2_rows(cases, options))
        table.summarize(OUR_FLOAT32, LARGE, partial(_is_among, large))
        yield table
    yield Table("Memory of the packed weights", [_memory(shape) for shape in cases])


def _is_among(cases: list[Shape], row: Row) -> bool:
    return row["shape"] in map(str, cases)


def _avx2_rows(cases: list[Shape], options: Options) -> list[Row]:
    times = avx2.race_types(cases, ("float32", "int16"), options.seconds)
    int16 = labelled(ours.NAME, "int16")
    return [
        {
            "shape": str(shape),
            **microseconds(seconds),
            OUR_FLOAT32: seconds[ours.NAME] / seconds[int16],
        }
        for shape, seconds in zip(cases, times, strict=True)
    ]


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
