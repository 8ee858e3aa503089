"""How `sweep` gets each cell's value for less than a call of the model.

runner      surveys the model and the metric, and tries the plans from the fastest down
plan        runs all cells with one choice of shortcuts, and checks them
calls       one call of the model, with some tools on
cells       the patches: one that surveys the values, one that edits several cells in one batch
batches     repeating a value for several cells, and taking it apart again
reuse       answers the calls that end before the edit from an earlier run
rows        computes only once the rows of a matrix product that cells have in common
checks      how far a shortcut's results may be from those of plain calls
metric      calls the user's metric, and shows what it reads beside the output
neighbours  shows whether other hooks and tools can be given a batch of many cells
routes      shows whether the experts of a mixture have one capacity for the whole batch
guards      puts back what a sweep changes, wherever Ctrl-C strikes
"""

from hookkit._stored import __getattr__ as __getattr__  # older pickles name this module
