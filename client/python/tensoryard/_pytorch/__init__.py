"""The PyTorch embedding modules, which `tensoryard.torch` exports."""
