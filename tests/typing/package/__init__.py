"""A small project as a user writes one. It is checked with the mixin, and again without."""
