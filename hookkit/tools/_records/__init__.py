"""Taking values from a model, keeping them, and showing them. `capture` and `monitor` share it.

    Observer  --put-->  Store (in memory, on disk, or statistics)  <--reads--  Capture

Read in this order:

    observer    the tool that takes the values and gradients at some paths
    stores      what an observer needs of a store, and the store in memory
    captures    the records, and `Capture`, through which users read them
    call_list   the list that `Capture.calls` gives when values are read on demand
    batches     the rows of those calls, in batches for training
    summary, comparison, figures      the tables and plots that are made from captures

The words:

    record      what is kept of one call of one module
    leaf        one tensor in a value, or its path, such as `output.0`
    phase       "forward" for values, and "backward" for gradients
    reduce      to apply the user's `keep=` to a tensor
    withhold    to keep a reason in place of a value that would be wrong. Reading it raises.
"""

from hookkit._stored import __getattr__ as __getattr__  # older pickles name this module
