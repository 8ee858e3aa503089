"""Structured values: finding the tensors inside them, and putting others in their place.

A module may take and return anything: a tuple, a dataclass, a `ModelOutput`, a graph. This part
treats each as a tree, with containers as its branches and tensors as its leaves. A leaf's path is
the keys that lead to it, joined by dots, as in `hidden_states.0`.

Read in this order:

    walk         `leaves` and `map_leaves`, and the outline of a value without its tensors
    containers   which values are containers, what their children are, and how each is rebuilt
    blueprint    rebuilding a container of an unknown class, on `state`, which reads raw state
    traceable    rebuilding the usual containers inside a compiled graph
    graphs       torch_geometric's containers
    copies       a copy that later writes cannot change, with a `placeholder` for a cache
    constants    handing a structured value out of a compiled graph
    mirror       repeating on a caller's container what `forward` did to our rebuilt one
"""
