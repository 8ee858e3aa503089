"""How `anatomy` finds a model's parts, from one call and with no names.

flow     records which tensor was computed from which, and in which module's call
streams  whether a call adds to a residual stream
stacks   which of those calls are the model's blocks
mlps     which module in a block is its MLP
"""

from hookkit._stored import __getattr__ as __getattr__  # older pickles name this module
