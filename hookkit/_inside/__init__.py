"""Values inside a `forward`: the paths `ops.*` and `attention.*`.

For each call of a module, an around hook asks the tools what they want, and runs `forward` under a
torch function mode, which sees every operation. Nothing here knows a model or a tool.

    following   the around hook, and the hooks that take the mode away while a child runs
    operations  the mode: numbers the operations, and hands the wanted ones to the tools
    ownership   whether an operation is the forward's own, or a child's, a hook's or ours
    names       what an operation and its arguments are called
    attention   recognises an attention that is written out
    fused       takes apart one that is a single kernel
    requests    what a tool asks for
"""
