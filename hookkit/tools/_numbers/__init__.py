"""Reducing tensors of any kind to a few numbers, without waiting for their device."""
