"""Captures on disk. `docs/storage.md` describes the format.

writer  streams a capture into a folder      reader  opens one
passes  tells the writer of each model call  shards  reads single tensors from the files
files   locks, and replacing a file safely   codec   structured values as JSON
layout  the names of the files               resuming  whether new values fit the stored ones
"""
