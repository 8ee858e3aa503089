"""TODO."""

from hookkit._stored import __getattr__ as __getattr__  # older pickles name this module
