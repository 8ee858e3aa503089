"""Captures on disk: `capture(to=folder)` and `load`. `docs/storage.md` describes the format.

Read in this order:

    files       the names of a folder's files, its lock, and replacing a file safely
    codec       structured values as JSON, with their tensors set aside
    shards      reads single tensors from the files
    reader      `load`, which rebuilds the records from the events
    writer      streams a capture into a folder, or adds to one that is resumed

The words:

    manifest    the JSON file that says what was asked for, and whether the writer finished
    shard       one safetensors file, with tensors and a list of events. It never changes.
    event       one JSON object: a call's values, a gradient, or the end of a pass
    place       where a tensor is stored, as `[number of the shard, number within it]`
    digest      a hash of the manifest's fixed fields, which ties each shard to its capture
"""
