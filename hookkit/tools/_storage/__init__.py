"""Captures on disk. `docs/storage.md` describes the format."""
