"""`capture`: recording copies of the values and gradients that pass through modules.

`_records/observer.py` takes the values, and a store in `_records/` or `_storage/` keeps them. This
folder adds what only `capture` needs.

Read in this order:

    capturing   `capture` and its tool
    stopping    `stop=`, which ends the forward pass once all is recorded
    starting    for `grads=True` on a frozen model: where in a call to start a graph
    frozen      how a graph is started, and the checks that the model behaves as before

The words:

    frozen      of a floating-point tensor: it requires no gradient
    alias       a tensor that shares a frozen tensor's memory, but requires a gradient
    source      the empty leaf that an alias's graph ends in
    start       one place where the model goes on with an alias in place of the original
"""

from hookkit._stored import __getattr__ as __getattr__  # older pickles name this module
