"""Tools for the jobs that people write hooks for. Import them from `hookkit`."""
