"""What the narrow types cost in accuracy on real models, beside the peers' narrow types."""

from collections.abc import Iterator

import numpy as np

from benchmarks.contenders import onnx_runtime, openvino, ours
from benchmarks.contenders.settings import labelled
from benchmarks.options import Options
from benchmarks.real_models import (
    DTLN,
    G2P_DECODER,
    G2P_ENCODER,
    NOAA,
    SILERO,
    RealModel,
    silero_frames,
)
from benchmarks.suites.precision import NARROW_TYPES
from benchmarks.table import Row, Table


def accuracy(options: Options) -> Iterator[Table]:
    errors = {model: _errors(model) for model in options.select((SILERO, DTLN, NOAA, G2P_ENCODER))}
    names = dict.fromkeys(name for by_name in errors.values() for name in by_name)
    rows = [
        {"library and type": name} | {str(m): e[name] for m, e in errors.items() if name in e}
        for name in names
    ]
    table = Table("Mean absolute error of the recurrent stack's y, on real inputs", rows)
    gains = [f"{_gain_of_int16(by_name):.1f} on {model}" for model, by_name in errors.items()]
    table.notes.append(f"bfloat16's error over int16's: {', '.join(gains)}")
    yield table
    if errors:
        yield Table("Whole models", [_decisions(dtype) for dtype in NARROW_TYPES])


def _errors(model: RealModel) -> dict[str, float]:
    problem, expected = model.recurrent_part(), model.case()["y"]
    contenders = [
        *(ours.forward(problem, 1, dtype) for dtype in ("float32", *NARROW_TYPES)),
        *openvino.forward(problem, 1, "bfloat16"),
    ]
    named = {contender.name: contender for contender in contenders}
    if problem.shape.kind == "lstm":
        for suffix, per_channel in ("", False), (", per channel", True):
            (contender,) = onnx_runtime.forward(problem, 1, "int8", per_channel)
            named[contender.name + suffix] = contender
    lengths = np.full(problem.shape.batch, problem.shape.steps)
    real = np.arange(len(expected))[:, None] < model.case().get("lengths", lengths)
    return {n: float(abs(c.outputs()[0] - expected)[real].mean()) for n, c in named.items()}


def _gain_of_int16(errors: dict[str, float]) -> float:
    return errors[labelled(ours.NAME, "bfloat16")] / errors[labelled(ours.NAME, "int16")]


def _decisions(dtype: str) -> Row:
    speech = SILERO.load(dtype).forward(silero_frames()[:, None]).out > 0.5
    agreement = (speech == (SILERO.case()["out"] > 0.5)).mean()
    kept, words = _words_kept(dtype)
    return {
        "type": dtype,
        "% of Silero's decisions as in float32": 100 * float(agreement),
        "g2p_en's words with the same phonemes": f"{kept} of {words}",
    }


def _words_kept(dtype: str) -> tuple[int, int]:
    """Greedy decoding keeps a word if it gives float32's token at each step, to its end."""
    case, decoder = G2P_ENCODER.case(), G2P_DECODER.load(dtype)
    h = G2P_ENCODER.load(dtype).forward(case["ids"], lengths=case["lengths"]).h_n
    tokens = decoder.forward(case["dec.ids"], h, lengths=case["dec.lengths"]).out.argmax(axis=-1)
    real = np.arange(len(tokens))[:, None] < case["dec.lengths"]
    same = ((tokens == case["dec.tokens"]) | ~real).all(axis=0)
    return int(same.sum()), len(same)
