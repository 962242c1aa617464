"""Tiled PyTorch, for any device and dtype."""
