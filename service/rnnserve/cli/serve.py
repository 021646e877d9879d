"""rnnserve serve"""

import logging.config
import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rnnserve.cli.common import (
    DescriptorFile,
    DType,
    GraphFlag,
    JoinFlag,
    Prefix,
    cell_name,
    fail,
)
from rnnserve.cli.models import NamedModel
from rnnserve.cli.text import axes_note

if TYPE_CHECKING:
    from rnnserve.cli.model_list import ModelEntry
    from rnnserve.support.settings import Settings

log = logging.getLogger(__name__)


def _option(name: str, help: str) -> Any:
    return typer.Option(envvar=f"RNNSERVE_{name.upper()}", help=help)


def serve(
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="Models, named by their stems, or a TOML or JSON list of them."),
    ] = None,
    name: Annotated[str | None, _option("name", "The model's name, for one file.")] = None,
    prefix: Prefix = None,
    descriptor: DescriptorFile = None,
    dtype: DType = None,
    graph: GraphFlag = False,
    join: JoinFlag = False,
    replace: Annotated[bool, _option("replace", "Let files replace what is stored.")] = False,
    host: Annotated[str | None, _option("host", "127.0.0.1 by default.")] = None,
    port: Annotated[int | None, _option("port", "8000 by default.")] = None,
    ssl_certfile: Annotated[Path | None, _option("ssl_certfile", "Serve TLS; in PEM.")] = None,
    ssl_keyfile: Annotated[Path | None, _option("ssl_keyfile", "The certificate's key.")] = None,
    keys_file: Annotated[Path | None, _option("keys_file", "Lines of NAME:ROLE:SECRET.")] = None,
    allow_keyless: Annotated[
        bool | None, _option("allow_keyless", "Listen beyond loopback without any key.")
    ] = None,
    log_level: Annotated[str | None, _option("log_level", "info; debug logs all requests.")] = None,
    data_dir: Annotated[Path | None, _option("data_dir", "Where cells and streams stay.")] = None,
    workers: Annotated[int | None, _option("workers", "Processes; 1 by default.")] = None,
    threads: Annotated[int | None, _option("threads", "Per worker; its share of CPUs.")] = None,
    store: Annotated[str | None, _option("store", "embedded (default) or redis://...")] = None,
    device: Annotated[str | None, _option("device", "cpu by default, or cuda.")] = None,
    sync: Annotated[
        bool | None, _option("sync", "Flush steps, so that they survive a power cut. The default.")
    ] = None,
) -> None:
    """Run the service."""
    settings = _settings(
        host=host,
        port=port,
        ssl_certfile=ssl_certfile,
        ssl_keyfile=ssl_keyfile,
        keys_file=keys_file,
        allow_keyless=allow_keyless,
        log_level=log_level,
        data_dir=data_dir,
        workers=workers,
        threads=threads,
        store=store,
        device=device,
        sync=sync,
    )
    flags = {"prefix": prefix, "descriptor": descriptor, "dtype": dtype, "graph": graph}
    named = _named_models(files or [], name, join, flags)

    import rnncell
    from rnnserve import startup
    from rnnserve.http import server
    from rnnserve.models.kinds.graphs import graph_limits
    from rnnserve.support import logs
    from rnnserve.wire.problems import Problem

    logging.config.dictConfig(logs.configuration(settings.log_level))
    limits = graph_limits(settings)
    models = {key: each.load(limits=limits) for key, each in named.items()}
    file_names = {key: " + ".join(file.name for file in each.files) for key, each in named.items()}
    try:  # before the files are stored, since a server that has the port may share the store
        listener = server.listen(settings)
    except OSError as error:
        fail(f"cannot listen on {settings.host} port {settings.port}: {error.strerror}")
    for key, each in named.items():
        model = models[key]
        if isinstance(model, rnncell.Cell):
            log.info("%r: %s", key, axes_note(model.descriptor.activation_format))
        suggestion = each.suggestion()
        if suggestion:
            log.info("%r is served as its file is. %s", key, suggestion)
    with ExitStack() as running:
        try:
            running.enter_context(startup.prepared(settings, models, file_names, replace=replace))
        except (Problem, rnncell.Error) as error:
            fail(str(error))
        del models  # the workers load their own
        server.run(settings, listener)


def _settings(**flags: object) -> Settings:
    from pydantic import ValidationError

    from rnnserve.support.settings import ENV_PREFIX, Settings
    from rnnserve.wire.encodings import invalid

    for flag, value in flags.items():  # through the environment, they reach the workers too
        if value is not None:
            os.environ[ENV_PREFIX + flag.upper()] = str(value)
    try:
        settings = Settings()
    except ValidationError as error:
        fail(str(invalid(error.errors())))
    if not (settings.all_keys() or settings.allow_keyless):
        for variable in (ENV_PREFIX + name for name in ("ADMIN_KEY", "KEYS", "KEYS_FILE")):
            if variable in os.environ:  # as when the command that was to give it failed
                fail(f"{variable} is empty: give it a value, or unset it to serve without keys")
    return settings


def _named_models(
    files: list[Path], name: str | None, join: bool, flags: dict[str, Any]
) -> dict[str, NamedModel]:
    if join:
        joined = NamedModel(files, join, **flags)
        joined.check()
        return {cell_name(files[0], name): joined}
    return {
        key: NamedModel([each.file], join, each.descriptor, each.prefix, each.dtype, each.graph)
        for key, each in _entries(files, name, flags).items()
    }


def _entries(files: list[Path], name: str | None, flags: dict[str, Any]) -> dict[str, ModelEntry]:
    """By name, from model files and from lists of them."""
    from rnnserve.cli.model_list import ModelEntry, is_model_list, read_model_list

    if name is not None and len(files) != 1:
        fail(f"--name needs exactly one file, got {len(files)}")
    entries: dict[str, ModelEntry] = {}
    for file in files:
        if not is_model_list(file):
            found = {cell_name(file, name): ModelEntry(file=file, **flags)}
        elif name is None:
            found = read_model_list(file, flags)
        else:
            fail(f"--name is for a model's file, and {file} names its models itself")
        for key, entry in found.items():
            if entries.setdefault(key, entry) != entry:
                fail(f"{entries[key].file} and {entry.file} would both be named {key!r}")
    return entries
