"""Reducing tensors of any kind to a few numbers, without waiting for their device.

Read in this order:

    plain       the numbers in a sparse, nested, distributed or wrapped tensor, as a plain one
    moments     the count, mean, spread and range of many tensors together

The words:

    wait        reading a result on the CPU, which blocks until the device has done all its work
    row         seven numbers that sum up one tensor, and can be joined with other rows
    by          a dimension, each of whose indices gets statistics of its own
"""
