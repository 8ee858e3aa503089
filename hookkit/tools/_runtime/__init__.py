"""What every tool stands on: its block, its calls, the choice of modules, and paths.

A tool says what it wants of each module, and what it does with a value. This part puts the hooks
in place, numbers the calls, keeps other threads and recomputations apart, and cleans up.

Read in this order:

    tool        `Tool`, `Tap` and `Call`: what a tool fills in, and how one call reaches it
    block       the `with` block, which installs all of a tool or none of it
    hooks       the entries in torch's hook tables, which hand each call to the taps
    attaching   putting a tap into those tables, taking it out, and pausing it
    passes      which calls belong to one call of the model
    traced      how a compiled graph reports its calls with no graph break
    selection, paths, place, requests     which modules, which value in a call, and where that is
    indexing, tokens                      which part of that value

The words:

    tap     one tool on one module
    call    one call of one module, as one tool sees it
    pass    one call of the model, with all the calls inside it
    path    a value in a call, such as `output.0`. A point is the part of a path that names an
            operation or a part of an attention, such as `ops.add.0`.
"""
