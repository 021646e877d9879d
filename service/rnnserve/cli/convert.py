"""rnnserve convert"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rnnserve.cli.common import DescriptorFile, DType, ModelFile, Prefix, fail, failing_on
from rnnserve.cli.text import printable

if TYPE_CHECKING:
    import rnncell


def convert(
    file: ModelFile,
    output: Annotated[
        Path | None, typer.Argument(help="The saved cell to write; none to only --check.")
    ] = None,
    prefix: Prefix = None,
    descriptor: DescriptorFile = None,
    dtype: DType = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="PRODUCT", help="Keep a product in float32; --check lists them."),
    ] = None,
    check: Annotated[
        Path | None,
        typer.Option(
            metavar="SAMPLE",
            help="Report the error and the speed-up against float32 on this input: "
            "x as .npy, or forward's inputs by name as .npz, .safetensors or .json.",
        ),
    ] = None,
) -> None:
    """Write a model as a saved cell, in any number type."""
    if output is None and check is None:
        fail("name the file to write, or pass --check SAMPLE")

    import rnncell
    from rnnserve.cli.measuring import accuracy, products, samples

    with failing_on(rnncell.Error):
        if output and output.exists() and not rnncell.is_saved_cell(output):
            fail(f"{output} exists and is not a saved cell, so it is not replaced")
        chosen, arrays = rnncell.read(file, prefix, descriptor, dtype)
        chosen = products.in_float32(chosen, keep or [])
        data = saved_bytes(chosen, arrays)
        if check:
            sample = samples.read(check, rnncell.Cell(chosen).signature.inputs)
            accuracy.report(chosen, arrays, sample)
    if output:
        try:
            rnncell.write_atomically(output, data)
        except OSError as error:
            fail(f"cannot write {output}: {error.strerror}")
        typer.echo(printable(f"wrote {output}: {len(data):,} bytes"))


def saved_bytes(descriptor: "rnncell.Descriptor", arrays: Mapping[str, object]) -> bytes:
    """What `Cell.to_bytes` would give, without the wait for a cell's kernels."""
    from rnncell import Weights, dump_saved

    return dump_saved(descriptor, Weights(descriptor, arrays) if arrays else None)
