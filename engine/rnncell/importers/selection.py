"""Which draft the user asked for: the file's whole model, or parts that they picked."""

from collections.abc import Callable

from rnncell.errors import DescriptorError, ModelFileError, listed
from rnncell.importers.drafts import recurrent
from rnncell.importers.options import LoadOptions
from rnncell.importers.source import Draft, Source


def select_draft(source: Source, prefix: str | None, options: LoadOptions) -> Draft:
    if prefix is not None and options.recurrent:
        raise DescriptorError("prefix and the descriptor's `recurrent` both pick a part: give one")
    if isinstance(options.recurrent, dict):
        return recurrent.from_names(options.recurrent, source.tensors)
    if options.recurrent:
        return recurrent.stacked([(name, _part(source, name)) for name in options.recurrent])
    if prefix is not None:
        return _part(source, prefix)
    if source.custom_class and not options.describes_model:
        raise ModelFileError(
            f"{source.custom_class!r:.100} is a custom class of model, whose code is not in the "
            "file. Build it as a Sequential or Functional model, or state its layers in a "
            f"descriptor{prefix_advice(source)}"
        )
    if source.model is None:
        return _only_part(source)
    try:
        return source.model()
    except ModelFileError as refusal:
        return _without_head(source, options, refusal)


def prefix_advice(source: Source) -> str:
    """A sentence to end a refusal with. It offers only the parts that can be served."""
    names = [name for name, make_draft in source.parts.items() if _attempt(make_draft)]
    if not names:
        return ""
    return (
        f". A prefix ({listed(names)}) serves that recurrent part alone: time-major, and without "
        "the layers before and after it"
    )


def _without_head(source: Source, options: LoadOptions, refusal: ModelFileError) -> Draft:
    """A refused model is served only if the cause lies in the layers that the user replaces."""
    headless = _attempt(source.headless_model) if source.headless_model else None
    if headless and "output_layers" in options.given:
        return headless
    message = str(refusal)
    if headless:
        message += (
            ". A descriptor's output_layers can replace all that follows the recurrent layers"
        )
    raise ModelFileError(message + prefix_advice(source)) from None


def _attempt(make_draft: Callable[[], Draft]) -> Draft | None:
    try:
        return make_draft()
    except ModelFileError:
        return None


def _only_part(source: Source) -> Draft:
    if not source.parts:
        raise ModelFileError(
            f"none of its tensors has a recurrent weight's name: {listed(source.tensors) or '()'}. "
            'Say which they are in a descriptor: {"recurrent": {"weight_ih": "its name", ...}}'
        )
    if len(source.parts) > 1:
        raise ModelFileError(
            f"it has {len(source.parts)} recurrent parts ({listed(source.parts)}), and does not "
            "say how they are joined. If they are a stack of like layers, list them bottom first "
            f"under a descriptor's `recurrent`{prefix_advice(source)}"
        )
    (make_draft,) = source.parts.values()
    return make_draft()


def _part(source: Source, prefix: str) -> Draft:
    """The part of that name or, failing that, the only one below it."""
    if not isinstance(prefix, str):
        raise DescriptorError(f"prefix must be a string, got {prefix!r:.60}")
    path = prefix.rstrip("./")
    if path in source.parts:
        return source.parts[path]()
    below = [name for name in source.parts if name.startswith((f"{path}.", f"{path}/"))]
    if len(below) != 1:
        raise ModelFileError(
            f"{prefix!r} must pick one recurrent part, and picks {len(below)}; the file has "
            f"{listed(source.parts) or 'none'}"
        )
    return source.parts[below[0]]()
