"""Turns a Keras model into ONNX.

`builder` writes nodes. `call` hands each layer's settings and weights to its converter, and refuses
the layer if any is left over. `wiring` follows a model from its inputs to its outputs, and `model`
is the entry point. The converters are in `layers` and `recurrence`.
"""
