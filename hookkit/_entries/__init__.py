"""What hookkit puts into torch's hook tables, and how it takes that out again.

A module keeps its hooks in ordered dicts, by id. Ours go into those same dicts, because FSDP,
pruning and quantization read, copy and edit them, and would miss a hook that was kept elsewhere.

Read in this order:

    tables      adding to those dicts and removing from them, and the ids that have a fixed meaning
    adapters    the callables that stand there for a user's pre-hook or forward hook
    handles     removing a hook, and pausing it
    pauses      remembering a paused hook's place among hooks that come and go
    around      around hooks, for which torch has no table
    temporary   hooks that last for one `with` block, and that a copy of the model must not keep

The words:

    table       one of a module's dicts of hooks, or of flags such as `with_kwargs`
    entry       what stands in a table under one id
    group       the around hooks, or the gradient hooks, of one module. They share one entry.
"""
