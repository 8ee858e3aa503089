"""In backward: gathering a call's gradients, and running its hooks.

Read in this order. The first three serve backward hooks, and the next two order grad hooks.

    passes     the state of one backward pass, which dies with it
    gradients  one call in one pass, from the first gradient at its output to its hooks
    running    calls the user's hooks, and checks what they return
    chain      orders the listeners that meet at one tensor
    totals     finds a tensor's total gradient when it has a later node
    workers    keeps the order of nodes on the engine's device threads

A share is *handed on* when it leaves its argument's outer node, after which no hook can edit it. A
*user* of a tensor is a node whose operation read it. A *second-order* pass goes through a graph
that an earlier pass made with `create_graph=True`.

Functions that torch calls as hooks are `always_eager`, or compiled autograd would trace them.
"""
