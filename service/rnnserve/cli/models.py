"""The model that a command names: one file, or several that are joined."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rnnserve.cli.common import fail, failing_on
from rnnserve.cli.text import in_flags

if TYPE_CHECKING:
    import rnncell


class NamedModel(NamedTuple):
    files: Sequence[Path]
    join: bool
    descriptor: Any = None
    prefix: str | None = None
    dtype: str | None = None
    graph: bool = False

    def read(self) -> tuple[rnncell.Descriptor | rnncell.GraphDescriptor, Any]:
        """As `rnncell.read` does."""
        import rnncell

        self.check()
        with self.failing():
            if self.join:
                return rnncell.read_joined(self.files, self.descriptor, self.dtype)
            [file] = self.files
            return rnncell.read(file, self.prefix, self.descriptor, self.dtype, graph=self.graph)

    def load(self, **options: Any) -> rnncell.Cell | rnncell.Graph:
        """As `rnncell.load` does, with its `threads` and `limits`."""
        import rnncell

        self.check()
        with self.failing():
            if self.join:
                return rnncell.join(self.files, self.descriptor, self.dtype, **options)
            [file] = self.files
            wishes = (self.prefix, self.descriptor, self.dtype)
            return rnncell.load(file, *wishes, graph=self.graph, **options)

    @contextmanager
    def failing(self) -> Iterator[None]:
        """The engine's refusals end the command, with any shipped descriptor that would help."""
        import rnncell

        with failing_on():
            try:
                yield
            except rnncell.Error as error:
                message = in_flags(str(error))
                may_need_descriptor = self.join and isinstance(error, rnncell.DescriptorError)
                suggestion = self.suggestion() if may_need_descriptor else None
                fail(f"{message}. {suggestion}" if suggestion else message)

    def check(self) -> None:
        count = len(self.files)
        if not self.join and count != 1:
            fail(f"name one model, or pass --join to make one of several; got {count}")
        if self.join and count < 2:
            fail(f"--join needs two model files or more, got {count}")
        if self.join and self.prefix is not None:
            fail("--prefix is for cells, and joined models are a graph")

    def suggestion(self) -> str | None:
        """A sentence on the shipped descriptor that fits, unless the user has given one."""
        from rnncell import loading

        return loading.descriptor_advice(self.files) if self.descriptor is None else None
