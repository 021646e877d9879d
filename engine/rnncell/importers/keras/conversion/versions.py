"""The releases in which Keras changed what a model computes, most of them in its masks.

A model is converted as the release that wrote its file runs it, since it was trained so.
"""

KERAS_3 = (3, 0)

# A merged step is real if it is in any input, where it had to be in all. Multiply, Maximum and
# Minimum leave out the inputs that are masked there. Before this, Keras 3 passed on no mask from
# a layer that takes a list.
MERGED_MASKS_UNITE = (3, 4)

# MultiHeadAttention heeds only the mask that comes with its query, and takes the masks off its
# inputs, so that later layers do not see them.
ATTENTION_TAKES_MASKS_OFF = (3, 8)

# Where all scores are masked, the weights are zero, where they were equal.
SOFTMAX_ZEROES_MASKED = (3, 10)
ATTENTION_ZEROES_MASKED = (3, 16)

# Recurrent layers and TimeDistributed obey a mask, and no longer pass it on.
RECURRENT_LAYERS_DROP_MASKS = (3, 16)
