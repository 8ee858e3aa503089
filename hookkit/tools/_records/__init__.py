"""The tables and figures that the tools return."""
