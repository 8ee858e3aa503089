"""One account of calls, which every tool stands on.

A tool says what it wants of each module, and what it does with a value. This part does the rest:

    tool      what a tool is, and the `Call` that it is handed
    paths     reading and replacing the value at a path
    account   which calls are under way: their numbers, the model's pass, recomputation, replicas
    traced    the same account, kept from inside a compiled graph
    stations  the entries in a module's hook tables, which all tools there share
    block     the `with` block: installs all or nothing, and cleans up after any exception

Hooks too need to know whose call it is and what a checkpoint repeats, so those two questions are
answered further down, in `_callers` and `_recomputation`.
"""
