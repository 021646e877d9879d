"""rnnserve convert"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from rnnserve.cli.common import (
    DescriptorFile,
    DType,
    GraphFlag,
    JoinFlag,
    Prefix,
    fail,
    failing_on,
)
from rnnserve.cli.models import NamedModel
from rnnserve.cli.text import printable

if TYPE_CHECKING:
    import rnncell

Arrays = Mapping[str, Any]


def convert(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE... [OUTPUT]",
            help="The model, or several with --join. Then the file to write; none to only --check.",
        ),
    ],
    prefix: Prefix = None,
    descriptor: DescriptorFile = None,
    dtype: DType = None,
    graph: GraphFlag = False,
    join: JoinFlag = False,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="PRODUCT", help="Keep a product in float32; --check lists them."),
    ] = None,
    check: Annotated[
        Path | None,
        typer.Option(
            metavar="SAMPLE",
            help="Report the error and the speed-up against float32 on this input: "
            "x as .npy, or the inputs by name as .npz, .safetensors or .json.",
        ),
    ] = None,
) -> None:
    """Write a model as one file: a saved cell or graph, in any number type."""
    output = files.pop() if len(files) > 1 else None
    if output is None and check is None:
        fail("name the file to write, or pass --check SAMPLE")

    import rnncell

    with failing_on(rnncell.Error):
        if output and output.exists() and not _is_saved_model(output):
            fail(f"{output} exists and is not a saved cell or graph, so it is not replaced")
        chosen, contents = NamedModel(files, join, descriptor, prefix, dtype, graph).read()
        if isinstance(chosen, rnncell.Descriptor):
            data = _cell_bytes(chosen, cast(Arrays, contents), keep or [], check)
        elif keep:
            fail("--keep names a cell's products, and this is a graph")
        else:
            data = _graph_bytes(chosen, contents, check)
    if output:
        try:
            rnncell.write_atomically(output, data)
        except OSError as error:
            fail(f"cannot write {output}: {error.strerror}")
        typer.echo(printable(f"wrote {output}: {len(data):,} bytes"))


def _is_saved_model(path: Path) -> bool:
    import rnncell

    return rnncell.is_saved_cell(path) or rnncell.is_saved_graph(path)


def _cell_bytes(
    descriptor: rnncell.Descriptor, arrays: Arrays, keep: list[str], check: Path | None
) -> bytes:
    import rnncell
    from rnnserve.cli.measuring import accuracy, products, samples

    descriptor = products.in_float32(descriptor, keep)
    data = saved_bytes(descriptor, arrays)
    if check:
        sample = samples.read(check, rnncell.Cell(descriptor).signature.inputs)
        accuracy.report(descriptor, arrays, sample)
    return data


def _graph_bytes(
    descriptor: rnncell.GraphDescriptor, onnx_bytes: bytes, check: Path | None
) -> bytes:
    import rnncell
    from rnnserve.cli.measuring import graph_accuracy, samples

    if check and not descriptor.is_narrow:
        fail("this graph has no narrow type, so there is nothing to check: pass --dtype")
    data = saved_bytes(descriptor, onnx_bytes)
    # Loading refuses what could not be served.
    graph = rnncell.Graph.from_bytes(data, threads=None if check else 1)
    if check:
        graph_accuracy.report(graph, samples.read_for_graph(check, graph.signature))
    return data


def saved_bytes(
    descriptor: rnncell.Descriptor | rnncell.GraphDescriptor, contents: Arrays | bytes
) -> bytes:
    """What `to_bytes` would give for the results of `rnncell.read`, without any compiling."""
    import rnncell
    from rnncell.graphs import saved as saved_graphs

    if isinstance(descriptor, rnncell.GraphDescriptor):
        return saved_graphs.dump(descriptor, cast(bytes, contents))
    weights = rnncell.Weights(descriptor, cast(Arrays, contents)) if contents else None
    return rnncell.dump_saved(descriptor, weights)
