"""Finding a gradient that an in-place write has led around our nodes, or refusing.

Autograd records a write through a view on the view's *base*, so the gradient goes around the view's
own node, and any hook on that:

    y = linear(x)    # a view of the matmul's result    Addmm <- View          (our hook is on View)
    y.relu_()        # recorded on the base             Addmm <- CopySlices    (View is never run)

Read in this order. The first three are helpers, and the others take one kind of write each.

    state              what is known of a call and its arguments until it returns
    region             cuts a view's part out of its base's gradient
    version_counters   tells whether memory was written, without keeping it alive
    written_arguments  `forward` wrote into an alias that it was given
    written_outputs    someone writes into an output that is a view, so we listen at its base too
    locators           decides, in each pass, which of those two places has the view's gradient
    alias_checks       an alias outlives the call, and it or its original is reshaped in place

A *write* is any in-place operation. It gives the base a new node, `CopySlices` if it went through a
view, and the node from before is the base's *old node*. A view that is used after a write is
*renewed*: torch gives it an `AsStrided` node that leads straight to the base's present node, past
any views in between. torch describes views and writes in "NOTE [ Autograd View Variables ]":

https://github.com/pytorch/pytorch/blob/v2.13.0/torch/csrc/autograd/variable.h
"""
