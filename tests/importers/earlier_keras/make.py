"""Writes models that earlier releases of Keras run in their own ways, with their outputs.

From the repository's root, with each release installed in turn:

    python -m tests.importers.earlier_keras.make tf_keras     # 2.22
    python -m tests.importers.earlier_keras.make keras        # 3.3.3 and 3.15.1
"""

import importlib
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from tests.importers.keras_models import drawn_inputs, models, randomized

keras = importlib.import_module(sys.argv[1])
RELEASE = ".".join(keras.__version__.split(".")[:2])
FILES = {
    "2.22": [
        *("masked_stack.h5", "states_and_masking.h5", "mask_kept_or_dropped.keras"),
        *("merges.h5", "nested.h5", "nested.keras", "bidirectional.h5", "operations.h5"),
        *("encoder_and_decoder.h5", "masked_transformer.keras", "hierarchy.h5", "cudnn.h5"),
    ],
    "3.3": ["merges.keras", "masked_transformer.keras"],
    "3.15": ["masked_stack.keras", "encoder_and_decoder.keras", "masked_transformer.keras"],
}


def cudnn(path):
    """These layers need a GPU, so plain ones run in their place: Keras converts the weights."""
    from tf_keras.src.layers import CuDNNGRU, CuDNNLSTM

    def stack(gru, lstm):
        both = keras.layers.Bidirectional(lstm(2))
        return keras.Sequential([keras.Input((None, 4)), gru(3, return_sequences=True), both])

    randomized(stack(CuDNNGRU, CuDNNLSTM)).save(path)
    model = stack(keras.layers.GRU, keras.layers.LSTM)
    model.load_weights(path)
    return model


def write(path):
    if path.stem == "cudnn":
        model = cudnn(path)
    else:
        model = randomized(models(keras)[path.stem]())
        model.save(path)
    inputs = drawn_inputs(model)
    outputs = model.predict(inputs if len(inputs) > 1 else inputs[0], verbose=0)
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    np.savez(f"{path}.inputs.npz", *inputs)
    np.savez(f"{path}.outputs.npz", *outputs)


archive_path = Path(__file__).parent / f"{RELEASE}.zip"
with tempfile.TemporaryDirectory() as folder:
    for name in FILES[RELEASE]:
        write(Path(folder, name))
    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(Path(folder).iterdir()):
            archive.write(path, path.name)
