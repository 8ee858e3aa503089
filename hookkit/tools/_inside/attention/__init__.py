"""Recognising each attention of a call, and handing its six parts to the tools.

No class or attribute name is read: an attention is recognised from the operations that run. However
the model lays out its tensors, the tools get `(batch, heads, position, ...)`. A part that cannot be
told for certain is refused with a reason.

Read in this order:

    recogniser  is shown every operation, and says at the end what was found
    parts       one attention's number, what was found of it, and why the rest was not
    forms       from a tensor as the model has it to (batch, heads, position, ...), and back
    splits      which dimensions of a tensor were split from the features, as heads are
    fused       an attention that is a single kernel
    written     one that is written out as two products and a softmax
    products    a product of matrices, with a letter for each dimension

The words:

    part        query, key, value, scores, probs, or heads (the result for each head)
    offer       to hand a part to the tools that asked for it
    live        of a part: it is edited or needs a gradient, so the model must go on with the
                tensor that the tools give back
    form        a pair of functions, from the model's layout to the tools' and back
    fold        batch and heads merged into one dimension, as `bmm` needs them
    window      a part of the positions that attends by itself. The tools get it as a sample
    group       heads that share their keys and values
    sink        an extra column beside the scores, which takes probability but has no value
    lineage     the products and softmaxes that a tensor was computed from
"""
