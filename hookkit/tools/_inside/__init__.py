"""Values inside a `forward`: the paths `ops.*` and `attention.*`.

For each call of a module, an around hook asks the tools what they want, and runs `forward` under a
torch function mode, which sees every operation. Nothing here knows a particular model or tool.

Read in this order:

    following   the around hook, and the hooks that suspend the mode while a child runs
    operations  the mode, which numbers the operations and picks out the requested ones
    delivery    hands a value to the tools that asked for it, or tells them why it cannot
    names       what an operation and its arguments are called
    attention/  recognises each attention of a call, and takes it apart
    notes       a mapping from tensors that does not keep them alive

`_context/origins.py` tells whether an operation is the forward's own, or a child's or a hook's.

The words:

    point       one operation or one part of an attention, such as `ops.add.0`
    request     what one tool wants at one point of one call (`_runtime/requests.py`)
    effect      what a request does: "watch" a value, "edit" it, or take part in its "graph"
    listener    a request to hear of every operation, as `list_paths` and `anatomy` make
"""
