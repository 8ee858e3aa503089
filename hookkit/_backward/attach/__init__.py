"""In forward: adding to one call the nodes at which backward will find its gradients.

Read in this order. The first two are the general path, and the others are special cases.

    attacher            one call from start to end, and the two aliases of each argument
    outputs             finds or makes a node for each tensor of the output
    simple              a faster path for one tensor in and one out
    inside_uses         an output that the call also uses itself
    returned_arguments  an argument that is returned beside other tensors
    compiled            a simpler version of all this, which Dynamo can trace

An *inside use* of a tensor is an operation of the call that reads it, and an *outside use* is one
after the call. A tensor is *older* if the call did not make it. torch numbers nodes as it makes
them, so the call's own are those numbered from `start` up to `end`.
"""
