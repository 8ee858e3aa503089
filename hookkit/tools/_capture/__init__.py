"""What `capture` and `monitor` share: taking values and gradients as they pass."""

from hookkit._stored import __getattr__ as __getattr__  # older pickles name this module
