"""`patch`, which replaces a value, and `skip`, which leaves a module out. `sweep` builds on both.

Dynamo traces this code into compiled models. That is why it has lists where generators would do,
and raises through `edit.refuse`.

Read in this order:

    patching    `patch` and its tool, which finds the value at a path
    edit        from the old value to the new one: copies, indices, constants
    recorded    the values of a `Capture`, as the source of an edit
    skipping    `skip` and its tool
    streams     what a skipped module returns
    state       finds objects that a module may change unnoticed, such as a cache

The words:

    edit        what the user gave to make the new value: a function, a constant or a `Capture`
    old, new    the value at the path before the edit and after it. `old` is never written into.
    stream      a tensor that goes into a module and comes out changed, in the same shape
"""

from hookkit._stored import __getattr__ as __getattr__  # older pickles name this module
