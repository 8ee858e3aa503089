"""Backward hooks and grad hooks.

The model's own gradients stay right because every tensor that we hand out is the original or a
true view of it, so autograd goes on tracking writes by itself. What a write can do is lead the
gradient *around* one of our nodes. Most of this package is about finding it again.

In the forward pass:

    hooks       a module's hooks, sorted by what they need
    watch       the two table entries that open and close each call
    crossing    one call, from its entrance to its exit
    shortcut    the same for the commonest calls, with less work
    inputs      gives `forward` views of its arguments, to learn the call's share of each gradient
    outputs     finds or makes a node for each output
    marks       the data-free operations that make those nodes
    compiled    the simpler version of all this that Dynamo can trace

In the backward pass:

    passes      the state of one pass, which dies with it
    call, side  what is remembered of one call
    visit       gathers that call's gradients in one pass, and runs its hooks
    edits       checks what a hook returned
    writes      follows a gradient around our nodes when `forward` wrote into an argument
    bypass      the same when the caller wrote into an output that is a view
    splits      finds a tensor's total gradient below the node that a backward hook added
    junction    orders the hooks that meet at one tensor
    region      a view's part of its base's gradient
"""
