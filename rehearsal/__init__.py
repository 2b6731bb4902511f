"""The CUDA path without a GPU: the real start-up and chunks on fake CUDA tensors, with every kernel built."""
