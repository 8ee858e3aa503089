"""What `patch`, `skip` and `sweep` share.

edit       from the old value to the new one: copies, indices, constants
recorded   the values of a `Capture`, as the source of an edit
streams    what a module that is skipped hands on
state      finds what a module may change without our seeing it
"""

from hookkit._stored import __getattr__ as __getattr__  # older pickles name this module
