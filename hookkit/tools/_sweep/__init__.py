"""`sweep`: a patch for each module and index, for less than one call of the model each.

The result must be what a loop over `patch` gives. So a shortcut is used only where it can be
checked, and a sweep whose check fails starts over with fewer shortcuts.

Read in this order:

    sweeping    `sweep`, which surveys the model and tries the plans from the fastest down
    plan        runs all cells with one choice of shortcuts, and checks them
    calls       one call of the model and the metric, and restoring what the calls change
    cells       the user's patch, applied to one cell, to a batch of cells, or to none
    targets     where the cells are in a value, and what `index=` leaves of each
    estimate    first-order estimates, from the gradients of the cells' strengths
    shortcuts   reusing what ran before the edit, and the rows that cells have in common
    probes      finding the metrics, hooks and models for which a shortcut is unsafe
    batches     repeating a value for several cells, and taking it apart again
    checks      how far a shortcut's results may be from those of plain calls
    grid        `Sweep`, the result
    heat_map    its figure

The words:

    target      the value that is edited in one module
    cell        one index into the swept dimensions of a target, such as (head 3, position 7)
    plain call  a call of the model with no shortcut, as the user's own loop would make it
    baseline    the output and the metric of a plain call with no edit
    effect      how far an edit moves the output or the metric from the baseline
    share       one cell's rows, in a batch that holds the inputs once for each of several cells
    plan        a choice of shortcuts: how many cells share a call, and whether calls are reused
"""

from hookkit._stored import __getattr__ as __getattr__  # older pickles name this module
