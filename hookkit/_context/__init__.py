"""Whose call this is, and what a checkpoint recomputes with.

A hook is a piece of state on a module, but users think of it as part of some piece of their
program: this request, this forward pass. This part works out, as a call begins, which hooks belong
to it. It is the only one beside `_torch/` that looks at Python's frames.

Read in this order:

    callers         whether a call is made from inside a `with` block; `local()`
    recomputation   running a checkpoint's recomputation with the hooks of its first run
    repeat_check    refusing a recomputation in which a hook gives another value
    origins         whether an operation is a `forward`'s own, or a child's, a hook's or ours
    frames          small questions about the stack, for the tools
    exiting         ending a block wherever Ctrl-C strikes

The words:

    block       a user's `with` statement around a tool or `local()`
    to serve    to run for a call. A hook that does not serve a call passes over it.
    region      the code that one checkpoint covers, and will run again in backward
"""
