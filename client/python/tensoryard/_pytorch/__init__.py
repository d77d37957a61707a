"""The modules that tensoryard.torch exports."""
