"""PyTorch's recurrent modules, on rnncell's kernels. Only this import brings PyTorch with it."""

from rnncell.torch.modules import GRU, LSTM, RNN, accelerate

__all__ = ["GRU", "LSTM", "RNN", "accelerate"]
