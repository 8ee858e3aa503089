"""How `sweep` gets each cell's value for less than a call of the model.

cells    the patches: one that surveys the values, one that edits several cells in one batch
reuse    answers the calls that end before the edit from an earlier run
rows     computes only once the rows of a matrix product that cells have in common
routes   shows whether the experts of a mixture have one capacity for the whole batch
batches  repeating a value for several cells, and taking it apart again
runner   tries the shortcuts, checks each, and does without those that fail
"""
