"""Recognising each attention of a call, and handing its six parts to the tools.

recogniser  is shown every operation, and says at the end what was found
written     an attention that is written out as products and a softmax
fused       one that is a single kernel
parts       one attention's number, what was found of it, and why the rest was not
products    a product of matrices, with a letter for each dimension
forms       from a tensor as the model has it to (batch, heads, position, ...), and back
"""
