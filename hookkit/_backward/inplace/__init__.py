"""What in-place writes need.

Autograd records a write through a view on the view's *base*, so the gradient goes around the
view's own node, and any hook on that:

    y = linear(x)    # a view of the matmul's result    Addmm <- View          (our hook is on View)
    y.relu_()        # recorded on the base             Addmm <- CopySlices    (View is never run)

    written_arguments  `forward` wrote into one of the views that it was given
    carrying_back      it reshaped one, and the caller's tensor has to follow
    written_outputs    someone writes into an output that is a view
    detours            whether, in one pass, that view's gradient is at its base
    child_uses         a hooked child wrote into that view, and went on using it
    reshapes           a written output whose base nobody else can reach, which is far easier
    second_names       a view of ours outlives the call, and one of the two names is reshaped
    forward_state      what all of these know of the call that is ending
    argument           an argument's views, and what they looked like before `forward`
    counter            counts the writes to some memory
    region             a view's part of its base's gradient
"""
