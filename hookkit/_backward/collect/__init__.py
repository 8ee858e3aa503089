"""In backward: gathering a call's gradients, and running its hooks.

gradients  one call in one pass, from the first gradient at its output to its hooks
simple     the same for the commonest calls, with less bookkeeping
held       keeps an output's gradient until then
running    calls the hooks
edits      checks what a hook returned
totals     a tensor's total gradient, when a backward hook has given it a second node
chain      orders the hooks that meet at one tensor
workers    keeps that order of events on the engine's device threads
passes     the state of one pass, which dies with it
"""
