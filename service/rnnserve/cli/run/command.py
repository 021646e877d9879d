"""The command, and the checks that come before any work."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rnnserve.cli.common import DescriptorFile, JoinFlag, fail, failing_on
from rnnserve.cli.models import NamedModel
from rnnserve.cli.text import printable

if TYPE_CHECKING:
    import rnncell
    from rnnserve.cli.run.recordings import SoundSource
    from rnnserve.wire.tensors import Array

_PICTURES = (".png", ".svg", ".pdf", ".jpg")


def run(
    models: Annotated[list[Path], typer.Argument(help="An audio model; several with --join.")],
    recording: Annotated[Path, typer.Argument(help="WAV or FLAC, at any rate.")],
    output: Annotated[
        Path, typer.Argument(help="For audio .wav or .flac; for values .csv or .npy.")
    ],
    descriptor: DescriptorFile = None,
    join: JoinFlag = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw a picture, such as a .png.")] = None,
) -> None:
    """Run a recording through an audio model, with no server.

    Without --descriptor, it takes the shipped one that fits the model.
    """
    import rnncell
    from rnnserve.cli.run import outputs
    from rnnserve.cli.run.recordings import opened

    named = NamedModel(models, join, descriptor, graph=True)
    named.check()
    inputs = [*models, recording, *([descriptor] if descriptor else [])]
    _check_can_write(output, inputs)
    if plot:
        _check_can_write(plot, [*inputs, output])
        _check_can_plot(plot, recording)

    with opened(recording) as source, failing_on(rnncell.Error):
        model, audio = _audio_model(named)
        write = outputs.writer_for(audio, output)
        try:
            with outputs.replacing(output) as temporary, _progress_bar(source) as blocks:
                summary = write(model, audio, source, blocks, temporary)
        except rnncell.TensorError as error:
            fail(f"{recording}: {error}")
        typer.echo(printable(f"wrote {output}: {summary}"))
    if plot:
        from rnnserve.cli.run import pictures

        with outputs.replacing(plot) as temporary:
            pictures.draw(audio, recording, output, temporary)
        typer.echo(printable(f"wrote {plot}"))


def _check_can_write(path: Path, others: list[Path]) -> None:
    with failing_on():
        for other in others:
            is_linked = path.exists() and other.exists() and path.samefile(other)
            if is_linked or os.path.realpath(path) == os.path.realpath(other):
                fail(f"writing {path} would overwrite {other}: choose another name")
        if path.exists() and not path.is_file():
            fail(f"cannot write {path}: it is not a plain file")


def _check_can_plot(path: Path, recording: Path) -> None:
    if recording.is_fifo():
        fail(f"--plot reads the recording a second time, and {recording} is a pipe")
    if path.suffix.lower() not in _PICTURES:
        fail(f"--plot {path} must end in one of {', '.join(_PICTURES)}")
    if importlib.util.find_spec("matplotlib") is None:
        fail("--plot needs matplotlib: pip install matplotlib")


def _audio_model(named: NamedModel) -> tuple[rnncell.Graph, rnncell.Audio]:
    import rnncell

    shipped = None if named.descriptor else rnncell.suggested_descriptor(*named.files)
    if shipped:
        typer.echo(f"using the descriptor {shipped!r}")
        named = named._replace(descriptor=shipped)
    model = named.load()
    if not isinstance(model, rnncell.Graph) or model.descriptor.audio is None:
        advice = named.suggestion() or "Give a --descriptor with `audio`, as docs/audio.md shows"
        fail(f"nothing says how {named.files[0]} takes audio. {advice}")
    return model, model.descriptor.audio


@contextmanager
def _progress_bar(source: SoundSource) -> Iterator[Iterator[Array]]:
    """Gives the recording's blocks, and moves as they are taken."""
    from rich import progress
    from rich.console import Console

    with progress.Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task("running", total=source.length)

        def blocks() -> Iterator[Array]:
            for block in source.blocks():
                yield block
                bar.advance(task, len(block))

        yield blocks()
