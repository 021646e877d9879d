"""PyTorch's checkpoints and modules.

`pickles` and `archives` read what `torch.save` writes, without PyTorch, and `checkpoints` picks
the weights from that. `export` makes ONNX of a live module, with the open axes that `axes` finds.
"""
