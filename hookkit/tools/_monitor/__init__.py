"""`monitor`: running statistics of values, gradients and optimizer steps, in constant memory.

It takes values as `capture` does, through `_records/observer.py`, but its store keeps only
statistics. Those stay on the device until they are read, so training never waits for them.

Read in this order:

    monitoring  `monitor`, its handle, and the store that measures each tensor
    tally       the statistics since the last read, and joining those of several processes
    steps       the weights, gradients and updates of an optimizer's steps
    reading     `Reading`, the table that a read gives

The words:

    key         a module, a path and a phase, which make one row of the table
    phase       "forward" for values and weights, "backward" for gradients, or "update"
    figures     the mean, std, min, max, root mean square and count of non-finite elements
    piece       which part of a distributed tensor this process holds
    withheld    left out, with a reason, because the figures would be wrong
"""

from hookkit._stored import __getattr__ as __getattr__  # older pickles name this module
