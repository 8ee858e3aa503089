"""`test_typing.py` puts `nn.Module` here for the run without the mixin."""

from hookkit import HookableModule as Module

__all__ = ["Module"]
