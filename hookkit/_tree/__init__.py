"""Structured values: finding the tensors inside them, and putting others in their place."""
