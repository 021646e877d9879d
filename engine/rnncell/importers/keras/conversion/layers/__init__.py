"""The converters of all layers but the recurrent ones, in a table `CONVERTERS` in each module.

A converter's result has a mask only if the converter gives it one, as Keras's layer does.
"""
