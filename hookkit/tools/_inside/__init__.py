"""Values inside a `forward`: the paths `ops.*` and `attention.*`.

For each call of a module, an around hook asks the tools what they want, and runs `forward` under a
torch function mode, which sees every operation. Nothing here knows a model or a tool.

    following   the around hook, and the hooks that take the mode away while a child runs
    operations  the mode: numbers the operations, and picks out the wanted ones
    ownership   whether an operation is the forward's own, or a child's, a hook's or ours
    attention   recognises each attention of a call, and takes it apart
    wanted    hands a value to the tools that want it, or tells them why they cannot have it
    names       what an operation and its arguments are called
    requests    what a tool asks for
    notes       what is known of each tensor, without keeping it alive
"""
