"""What `patch`, `skip` and `sweep` share.

edit       from the old value to the new one: copies, indices, constants
recorded   the values of a `Capture`, as the source of an edit
repeating  checks that an edit does in a recomputation what it did the first time
returns    whether a module that is skipped would have returned a tuple
source     what a function returns and assigns, for `returns` to follow
state      finds what a module may change without our seeing it
"""
