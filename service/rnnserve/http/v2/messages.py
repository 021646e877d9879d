"""An inference request and its reply: JSON, then the bytes of the tensors that it leaves out."""

import codecs
import math
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import DecodeError, Meta, Struct, ValidationError, json

from rnnserve.http.reply import Body
from rnnserve.support.resources.messages import Messages, join_short
from rnnserve.support.resources.requester import Requester
from rnnserve.wire import tensors
from rnnserve.wire.encodings import JSON, Encoding, Piece
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import MAX_TENSORS
from rnnserve.wire.tensors import Array

VERSION = "1"  # the protocol's are numbers, and ours are hashes: this one is always the current

DATATYPE_OF = {
    dtype: name.replace("bfloat", "BF").replace("float", "FP").upper()
    for name, dtype in tensors.DTYPES.items()
}
_DTYPE_OF = {datatype: dtype for dtype, datatype in DATATYPE_OF.items()}

_FEW_BYTES = 2**18  # which take less time to copy than to send apart

Size = Annotated[int, Meta(ge=0, lt=2**31)]


class TensorParameters(Struct, frozen=True):
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str = ""

    def __post_init__(self) -> None:
        if self.classification or self.shared_memory_region:
            raise ValueError("classification and shared memory are not supported")


class Input(Struct):
    name: str
    shape: Annotated[tuple[Size, ...], Meta(max_length=tensors.MAX_AXES)]
    datatype: str
    parameters: TensorParameters | None = None
    data: Any = None  # lists as they come, then an array


class Output(Struct):
    name: str
    parameters: TensorParameters | None = None


class Parameters(Struct, frozen=True):
    binary_data_output: bool = False
    sequence_id: Annotated[int, Meta(ge=0)] | Annotated[str, Meta(max_length=128)] = 0
    sequence_start: bool = False
    sequence_end: bool = False
    seq: int | Literal["any"] = "any"
    output_dtype: Literal["float32", "bfloat16", "float16"] | None = None


class InferRequest(Struct):
    """Clients add members of their own, which are ignored."""

    inputs: Annotated[list[Input], Meta(max_length=MAX_TENSORS)]
    outputs: Annotated[list[Output], Meta(max_length=MAX_TENSORS)] | None = None
    id: str | None = None
    parameters: Parameters | None = None


class InferCall(Struct):
    """A request, decoded."""

    inputs: dict[str, Array]
    outputs: dict[str, bool]  # whether each goes as bytes; empty where the caller named none
    id: str | None
    parameters: Parameters

    @property
    def wants_only_bytes(self) -> bool:
        return all(self.outputs.values()) if self.outputs else self.parameters.binary_data_output


class InferResult(NamedTuple):
    outputs: dict[str, Array]
    parameters: dict[str, Any]  # `version`, or a sequence's `seq`


_DECODER = json.Decoder(InferRequest)
_NO_PARAMETERS = Parameters()


async def decode(
    messages: Messages, requester: Requester, body: bytes, json_length: bytes | None
) -> InferCall:
    end = len(body) if json_length is None else _length(json_length, len(body))
    request = await messages.parse(requester, _parse, JSON, body[:end])
    inputs = {}
    for each in request.inputs:
        if each.name in inputs:
            raise _invalid(each, "it is given twice")
        if each.data is None:
            each.data = _from_bytes(each, body, end)
            end += each.data.nbytes
        inputs[each.name] = each.data
    if end != len(body):
        raise Problem("malformed_body", f"{len(body) - end} bytes follow the last input's")
    parameters = request.parameters or _NO_PARAMETERS
    outputs = {}
    for output in request.outputs or ():
        own = output.parameters and output.parameters.binary_data
        outputs[output.name] = parameters.binary_data_output if own is None else bool(own)
    return InferCall(inputs, outputs, request.id, parameters)


async def encode(
    messages: Messages, requester: Requester, name: str, call: InferCall, result: InferResult
) -> tuple[Body, int | None]:
    """The body and, if bytes follow its JSON, that JSON's length."""
    outputs = []
    binary: list[Piece] = []
    binary_bytes = 0
    for key, array in result.outputs.items():
        output: dict[str, Any] = {
            "name": key,
            "datatype": DATATYPE_OF[array.dtype],
            "shape": array.shape,
        }
        if call.outputs.get(key, call.parameters.binary_data_output):
            output["parameters"] = {"binary_data_size": array.nbytes}
            binary.append(tensors.bytes_of(array))
            binary_bytes += array.nbytes
        else:
            output["data"] = array.ravel()
        outputs.append(output)

    fields: dict[str, Any] = {} if call.id is None else {"id": call.id}
    fields["model_name"] = name
    fields["model_version"] = VERSION
    fields["parameters"] = result.parameters
    if len(binary) == len(outputs):
        fields["outputs"] = outputs
        text: list[Piece] = [JSON.encode(fields)]
    else:
        text = await _text_with_data(messages, requester, fields, outputs)

    text_bytes = sum(map(len, text))
    json_length = text_bytes if binary else None
    if text_bytes + binary_bytes <= _FEW_BYTES:
        return b"".join(text + binary), json_length
    return join_short(text + binary), json_length


async def _text_with_data(
    messages: Messages, requester: Requester, fields: dict[str, Any], outputs: list[dict[str, Any]]
) -> list[Piece]:
    """The outputs are encoded apart and never joined, since copying them would stall the loop."""
    text: list[Piece] = [JSON.encode(fields).removesuffix(b"}"), b',"outputs":[']
    for index, output in enumerate(outputs):
        if index:
            text.append(b",")
        encoded = await messages.encode_in_pieces(requester, JSON, output)
        text.extend([encoded] if isinstance(encoded, bytes) else encoded)
    text.append(b"]}")
    return text


def _length(header: bytes, size: int) -> int:
    if header.isdigit() and len(header) < 20 and 0 < (length := int(header)) <= size:
        return length
    raise Problem(
        "malformed_body",
        f"Inference-Header-Content-Length must be from 1 to the body's length, {size}; "
        f"got {header.decode('latin-1')!r:.40}",
    )


def _parse(_: Encoding, text: bytes) -> InferRequest:
    try:
        request = _DECODER.decode(text.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        raise Problem("invalid_request", f"{error!s:.400}") from None
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Problem("malformed_body", f"invalid JSON: {error}") from None
    for each in request.inputs:
        if each.datatype not in _DTYPE_OF:
            known = ", ".join(_DTYPE_OF)
            raise _invalid(each, f"datatype must be one of {known}, got {each.datatype!r:.40}")
        if 0 in each.shape:
            try:
                tensors.check_empty(each.shape)
            except ValueError as error:
                raise _invalid(each, str(error)) from None
        size = each.parameters.binary_data_size if each.parameters else None
        if (each.data is None) == (size is None):
            raise _invalid(each, "it needs either data or the parameter binary_data_size")
        if size is None:
            each.data = _from_lists(each)
        elif size != (needed := math.prod(each.shape) * _DTYPE_OF[each.datatype].itemsize):
            raise _invalid(each, f"its shape takes {needed} bytes, but binary_data_size is {size}")
    return request


def _from_lists(input: Input) -> Array:
    """In a type that holds the datatype's values. The engine converts them to the input's own."""
    try:
        if type(input.data) is not list:
            raise ValueError("data must be a list")
        is_narrow_float = input.datatype in ("FP32", "FP16", "BF16")
        array = (tensors.decode if is_narrow_float else tensors.decode_exactly)(input.data)
        assert isinstance(array, np.ndarray)
        if array.size != (count := math.prod(input.shape)):
            raise ValueError(f"its shape takes {count} values, but data has {array.size}")
        kind = _DTYPE_OF[input.datatype].kind
        if count and (kind == "b") != (array.dtype.kind == "b"):
            wanted = "true and false" if kind == "b" else "numbers"
            raise ValueError(f"data must hold {wanted}, since it is {input.datatype}")
        if kind not in "biu":
            array = array.astype(np.float32 if is_narrow_float else np.float64, copy=False)
        elif count and array.dtype.kind == "f":
            raise ValueError(f"data must hold integers, since it is {input.datatype}")
        else:  # PCM is scaled by its type
            typed = array.astype(_DTYPE_OF[input.datatype])
            if not np.array_equal(typed, array):
                raise ValueError(f"data holds values that do not fit {input.datatype}")
            array = typed
        return array.reshape(input.shape)
    except ValueError as error:
        raise _invalid(input, str(error)) from None


def _from_bytes(input: Input, body: bytes, offset: int) -> Array:
    try:
        array = tensors.from_bytes(input.shape, _DTYPE_OF[input.datatype], body, offset)
    except TypeError, ValueError:
        detail = f"the {len(body) - offset} bytes left in the body do not fill shape {input.shape}"
        raise _invalid(input, detail) from None
    # It may be unaligned, which the engine takes longer to mend than a small copy takes.
    return array.copy() if array.nbytes <= _FEW_BYTES else array


def _invalid(input: Input, cause: str) -> Problem:
    return Problem("invalid_tensor", f"input {input.name!r:.80}: {cause}")
