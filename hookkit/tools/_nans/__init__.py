"""`find_nans`: naming the module, or the operation, in which a NaN first appears.

Read in this order:

    finder      `find_nans` and its tool, which picks the module to blame
    extremes    notes bad numbers without a wait for the device, and picks the operation

The words:

    kind        one sort of bad number: "NaN", "inf" or "-inf"
    given       what went into a call or operation: arguments, or the gradients of its output
    made        what came out of it: its output, or the gradients of its arguments
    judge       to read the checks that are waiting, and raise if one made a bad number
"""

from hookkit._stored import __getattr__ as __getattr__  # older pickles name this module
