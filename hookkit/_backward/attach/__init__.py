"""In forward: adding to one call the nodes at which backward will find its gradients.

open_call  one call, from its last pre-hook to its last forward hook
simple     the commonest calls, with less to search for
arguments  gives `forward` views of its arguments
outputs    finds or makes a node for each tensor of the output
passed_on  an argument that is returned beside other tensors
separated  an output that the call also uses itself
compiled   the simpler version of all this that Dynamo can trace
tickets    runs a user's grad hook from inside a compiled graph
"""
