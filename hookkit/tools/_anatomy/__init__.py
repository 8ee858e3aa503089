"""`anatomy` and `list_paths`: what a model is made of, from one call of it.

`anatomy` reads no name of a class or an attribute. It records how data flows through the call, and
looks in that record for repeated modules that add to a residual stream.

Read in this order:

    parts       `anatomy` and its table
    flow        records which tensor was computed from which, and in which module's call
    streams     whether a call adds to a residual stream
    stacks      which of those calls are the model's blocks
    mlps        which module in a block is its MLP
    path_list   `list_paths`, which needs none of the others

The words, for `y = x + mlp(norm(x))`:

    projection  a product with a matrix of weights, as in a `Linear` or a convolution
    stream      the value that enters as `x` and leaves as `y`
    bypass      the values that lead from `x` to `y` with no projection
    branch      what is computed from the stream through a projection: `mlp(norm(x))`
    merge       the sum that adds a branch to the bypass
    shortcut    what takes the place of the bypass where the shape changes: one projection
    block       a repeated module that adds to a stream. Its peers are the others like it.
    stack       blocks that pass one stream along, such as an encoder. It may have several
                stages, as a ResNet does.
"""

from hookkit._stored import __getattr__ as __getattr__  # older pickles name this module
