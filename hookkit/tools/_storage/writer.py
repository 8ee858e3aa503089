"""Streaming a capture into a folder.

Tensors and events wait in memory until they fill a shard, which is then written whole and renamed
into place. So a writer that is killed leaves only whole shards. Two passes may look like this:

    {"module": "h.0", "call": 0, "within": 0, "values": {"output": {"tensor": [0, 0]}}, ...}
    {"ended": 0}
    {"module": "h.0", "call": 1, "within": 1, "values": {"output": {"tensor": [0, 1]}}, ...}

Pass 1 has no end. A run with `resume=True` adds `{"dropped": [1]}`, and makes that pass again.
"""

from __future__ import annotations

import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hookkit._errors import HookError, PathError, UsageError, import_extra
from hookkit._stored import stored
from hookkit._text import module_label
from hookkit._torch.operations import outside_modes
from hookkit._torch.transforms import outside_transforms
from hookkit._tree.walk import Outline, fill
from hookkit.tools._records.captures import Record, Selection
from hookkit.tools._records.stores import Reduce, reduced, refuse_kept
from hookkit.tools._storage import files
from hookkit.tools._storage.codec import Json, encode, encode_tensor, other_kind
from hookkit.tools._storage.reader import FolderRecords, Manifest, read_manifest, selection_in
from hookkit.tools._storage.shards import DTYPES, describe_tensor

SHARD_BYTES = 32 * 2**20
"""A shard is written once this much is waiting, which bounds the memory in use."""

_ALIGNMENT = 16
_SHARD_ENTRIES = 10_000  # safetensors limits the size of a header
_EVENT_BYTES = 8 * 2**20
# A shard is also written as a pass ends after this long, which bounds the work that a kill loses.
_SHARD_SECONDS = 10


@stored
class WriteError(HookError, OSError):
    """A capture could not be written."""


class Destination:
    """A folder that a capture is to be written to. Nothing is touched before `open`."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: nn.Module,
        selection: Selection,
        *,
        resume: bool,
    ) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise UsageError(f"to= must be the path of a folder, but got {folder!r}.")
        import_extra("safetensors.torch", "disk")
        import_extra("filelock", "disk")
        self._shapes = _parameter_shapes(model)
        self._top, self._selection, self._resumes = (
            Path(folder).expanduser().absolute(),
            selection,
            resume,
        )
        rank = files.own_rank()
        self._folder = self._top if rank is None else files.rank_folder(self._top, rank)
        self._manifest_to_resume()

    def _manifest_to_resume(self) -> Manifest | None:
        """`None` if the folder is free. Raises if it holds anything that cannot be added to."""
        folder = self._folder
        has_own = (folder / files.MANIFEST).exists()
        has_others = files.rank_folders(folder) or (
            not has_own and (self._top / files.MANIFEST).exists()
        )
        if not (has_own or has_others or files.count_shards(folder)):
            return None
        if has_others or not (has_own and self._resumes):
            remedy = "Pass resume=True to add to it" if has_own else "Other processes wrote it"
            raise WriteError(
                f"{folder} already holds a capture. {remedy}. Otherwise delete it, or use another "
                "folder."
            )
        manifest = read_manifest(folder)
        if manifest["version"] == 1:
            raise WriteError(
                f"The capture in {folder} has format version 1, which does not say where a call of "
                "the model ends, so it cannot be resumed. It still loads. Use another folder."
            )
        stored, wanted = selection_in(manifest), self._selection
        if (stored.at, stored.has_grads) != (wanted.at, wanted.has_grads):
            raise WriteError(
                f"Cannot resume the capture in {folder}: it holds {stored.at} with grads="
                f"{stored.has_grads}, and not {wanted.at} with grads={wanted.has_grads}. Ask for "
                "the same modules and paths, or use another folder. If torch.compile has changed "
                "the names, give capture the model that it was given before."
            )
        if stored.part != wanted.part:
            raise WriteError(
                f"Cannot resume the capture in {folder}: it was made with index={stored.part}, "
                f"and not index={wanted.part}. Use the same index, or another folder."
            )
        if problem := _other_shapes(manifest.get("parameters", self._shapes), self._shapes):
            raise WriteError(
                f"Cannot resume the capture in {folder}: {problem}. Use the same model, or another "
                "folder."
            )
        return manifest | {"version": max(manifest["version"], 3), "parameters": self._shapes}

    def open(self) -> Writer:
        """Lock the folder, check it again under the lock, and begin to write."""
        folder = self._folder
        is_new = not folder.exists()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            unlock = files.lock(folder / files.LOCK)
        except TimeoutError:
            raise WriteError(
                f"{folder} is in use: another capture is writing to it now. Wait for that one to "
                "end, or use another folder."
            ) from None
        except OSError as error:
            raise WriteError(f"Cannot start a capture in {folder}: {error}") from error
        try:
            manifest = self._manifest_to_resume() or self._new_manifest()
            return Writer(folder, manifest, unlock, resumes=self._resumes, made_folder=is_new)
        except BaseException:
            unlock()
            raise

    def _new_manifest(self) -> Manifest:
        at, other_names, has_grads, index = self._selection
        first = next(iter(at.values()))
        return {
            "format": files.FORMAT,
            "version": 3 if index is None else 4,
            "id": uuid.uuid4().hex,
            "at": first if all(each == first for each in at.values()) else at,
            "modules": [*at],
            "other_names": other_names,
            "grads": has_grads,
            **({} if index is None else {"index": index}),
            "complete": False,
            "shards": 0,
            "parameters": self._shapes,
        }


class Writer(FolderRecords):
    """A `Store` on disk. An event is written in the same shard as its tensors or a later one.

    Files are only ever added. So what a resumed capture drops stays on disk, and an event says so.
    """

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        unlock: Callable[[], None],
        *,
        resumes: bool,
        made_folder: bool,
    ) -> None:
        super().__init__(folder, manifest)
        self._folder, self._unlock, self._made_folder = folder, unlock, made_folder
        self.allows_no_calls = resumes
        self._tensors: dict[str, Tensor] = {}
        self._events: list[str] = []
        self._bytes = self._event_bytes = 0
        self._has_failed = self._is_closed = False
        self._flushed_at = time.monotonic()
        self._process = os.getpid()
        self.read_shards()
        self._has_results = bool(self.in_order)
        self._drop_passes([*self.unfinished])
        self._unchecked = {
            (name, path): len(calls)
            for name, calls in self.by_module.items()
            for path in calls[0].values
        }
        """For each module and path that has no new value yet, how many calls the folder held."""
        self._misfit: WriteError | None = None
        """The error, once a resumed run has given a value unlike those that are stored."""
        self._as_found = None
        """The manifest and the counts of shards and calls, if the folder held a capture."""
        if self._unchecked:
            text = (folder / files.MANIFEST).read_bytes()
            self._as_found = text, self.shard_count, dict(self._unchecked)
        # One buffer for all shards. Separate copies would leave the heap ever more fragmented.
        with torch.inference_mode(False), outside_transforms():
            size = SHARD_BYTES + -SHARD_BYTES % _ALIGNMENT
            self._buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
        self._typed_buffers: dict[torch.dtype, Tensor] = {}
        self._write_manifest(complete=False)

    # --- Values -------------------------------------------------------------------------------

    def put(self, record: Record, path: str, value: Any, reduce: Reduce) -> None:
        record.values[path] = data = self._encode(record, value, reduce, path)
        if self._unchecked or self._misfit:
            self._check_fit(record.module, path, data)

    def _is_forked(self) -> bool:
        """A `DataLoader` worker inherits this writer, and would overwrite its parent's shards."""
        return os.getpid() != self._process

    def _encode(self, record: Record, value: Any, reduce: Reduce, path: str) -> Json:
        """Store what `reduce` keeps of each tensor in `value`, and give the JSON for the whole."""
        if self._is_forked():
            return None
        put = partial(self._put_tensor, record)

        def on_kept(tensor: Tensor, at: str) -> Json:
            with outside_transforms():
                return encode_tensor(tensor, lambda dense: put(dense, at))

        def on_tensor(tensor: Tensor, at: str) -> Json:
            kept = reduced(reduce, tensor, at)
            return encode(kept, at, on_kept, put, partial(refuse_kept, "stored", record.module))

        return encode(value, path, on_tensor, put)

    def _check_fit(self, module: str, path: str, data: Json) -> None:
        """Raise if a resumed run's first value at a path is unlike all the stored ones.

        Later values are not checked, since dtype and rank may vary within one run too.
        """
        with self.lock:
            count = self._unchecked.pop((module, path), 0)
            stored = (each.values[path] for each in self.by_module.get(module, [])[:count])
            if problem := other_kind(stored, data, path, self._describe):
                self._misfit = WriteError(
                    f"Cannot resume the capture in {self._folder}: {module_label(module)!r} gave "
                    f"{problem}. Use the same dtype, inputs and keep=, or another folder."
                )
            if self._misfit:
                raise self._misfit

    def _describe(self, place: Any) -> str:
        if place[0] < self.shard_count:
            return self.shards.describe(place)
        waiting = self._tensors[str(place[1])]
        return describe_tensor(waiting.dtype, waiting.dim())

    def put_shape(self, record: Record, path: str, outline: Outline, leaves: list[str]) -> None:
        """Note the structure of a value's gradients, with `{"grad": path}` for each tensor.

        `encode` takes only real values, so each leaf is first filled with an empty tensor that is
        then known by its id.
        """
        put = partial(self._put_tensor, record)
        marks = {id(mark := torch.empty(0)): (mark, leaf) for leaf in leaves}

        def on_tensor(tensor: Tensor, at: str) -> Json:
            if id(tensor) in marks:
                return {"grad": marks[id(tensor)][1]}
            return put(tensor, at)  # such as the sizes of a packed sequence

        shape = encode(fill(outline, [mark for mark, _ in marks.values()]), path, on_tensor, put)
        record.grad_shapes = {**record.grad_shapes, path: shape}

    def finish(self, record: Record) -> None:
        if self._is_forked():
            return
        with self.lock:
            self.add(record)
            self._has_results |= record.within is None
            within = {} if record.within is None else {"within": record.within}
            self._add_call(record, values=record.values, shapes=record.grad_shapes, **within)

    def withhold(self, record: Record, phase: str, path: str, reason: str) -> None:
        record.withhold(phase, path, reason)
        self._add_call(record, withheld=[phase, path, reason])

    def put_grad(self, record: Record, leaf: str, grad: Tensor, reduce: Reduce, run: int) -> None:
        record.add_grad(leaf, data := self._encode(record, grad, reduce, leaf), run)
        self._add_call(record, path=leaf, grad=data, **{"pass": run})

    def _add_call(self, record: Record, **fields: Json) -> None:
        if record.reduced:
            fields["reduced"] = sorted(record.reduced)
        self._add(json.dumps({"module": record.module, "call": record.number, **fields}))

    def _put_tensor(self, record: Record, tensor: Tensor, path: str) -> Json:
        """Copy a dense tensor into the waiting shard, and give the JSON that refers to it."""
        if not _can_store(tensor.dtype):
            raise HookError(
                f"capture: {path!r} of {module_label(record.module)!r} has dtype {tensor.dtype}, "
                "which safetensors cannot store. Convert it with keep=."
            )
        with self.lock, outside_transforms():
            place = [self.shard_count, len(self._tensors)]
            start, end = self._bytes, self._bytes + tensor.nbytes
            if end < SHARD_BYTES:
                self._tensors[str(place[1])] = self._room_for(tensor, start).copy_(tensor)
                self._bytes = end + -end % _ALIGNMENT
            else:  # it fills the shard and is written at once, so it needs no copy
                self._tensors[str(place[1])] = tensor.cpu().contiguous().as_subclass(Tensor)
                self._flush()
        return {"tensor": place}

    def _room_for(self, tensor: Tensor, start: int) -> Tensor:
        """A view of the buffer from byte `start` on, with the dtype and shape of `tensor`."""
        dtype, shape = tensor.dtype, tensor.shape
        if dtype not in self._typed_buffers:
            with torch.inference_mode(False):  # or only that mode could write into it
                self._typed_buffers[dtype] = self._buffer.view(dtype)
        return self._typed_buffers[dtype].as_strided(
            shape, _strides(shape), start // dtype.itemsize
        )

    def tensor(self, place: Any) -> Tensor:
        """Read a tensor, which may still be waiting in memory."""
        with self.lock:
            if place[0] == self.shard_count and not self._has_failed:
                return self._tensors[str(place[1])].clone()
        return super().tensor(place)

    # --- Calls of the model -------------------------------------------------------------------

    def settle_pass(self, number: int, *, is_whole: bool) -> None:
        if self._has_failed or self._is_closed:
            return
        if is_whole:
            self._has_results |= self.unfinished.pop(number, None) is not None
            self._add(f'{{"ended": {number}}}')
            self._flush_if_overdue()
        else:
            self._drop_passes([number])
            self.count_failed_pass(number)

    def count_failed_pass(self, number: int) -> None:
        self._add(f'{{"failed": {number}}}')

    def _drop_passes(self, numbers: list[int]) -> None:
        if any(number in self.unfinished for number in numbers) and not self._has_failed:
            self.drop(numbers)
            self._add(json.dumps({"dropped": numbers}))

    # --- Files --------------------------------------------------------------------------------

    def close(self, error: BaseException | None) -> None:
        if self._is_forked():
            return
        try:
            with self.lock:
                if not self._has_failed:
                    self._close(error)
        finally:
            self._is_closed, self.is_recording = True, False
            vars(self).pop("_buffer", None)
            self._typed_buffers = {}
            self._unlock()
            if self._made_folder:
                with suppress(OSError):  # unless it is empty
                    self._folder.rmdir()

    def _close(self, error: BaseException | None) -> None:
        """Write what is waiting and the manifest, or clear up after a run that was a mistake."""
        if self._misfit and self._undo():
            return
        awaits_backward = "returned" in self._pending.values()
        super().close(error)
        is_mistake = isinstance(error, PathError | UsageError) or (error and not self.in_order)
        if is_mistake and not (self._has_results or awaits_backward):
            self._delete_files()  # so that the corrected program finds the folder free
            return
        if self.allows_no_calls:
            self._drop_passes([*self.unfinished])
        self._flush()
        self._write_manifest(complete=error is None)

    def _undo(self) -> bool:
        """Put a resumed folder back as it was found, unless this run is past its first pass."""
        assert self._as_found is not None
        text, shard_count, counts = self._as_found
        self._drop_passes([*self.unfinished])
        if any(len(self.by_module[name]) > count + 1 for (name, _), count in counts.items()):
            return False
        for number in reversed(range(shard_count, self.shard_count)):
            files.shard_file(self._folder, number).unlink()
        self.shard_count = shard_count
        with self._replacing(self._folder / files.MANIFEST) as file:
            file.write_bytes(text)
        return True

    def _delete_files(self) -> None:
        self.drop([*self.unfinished])
        for number in reversed(range(self.shard_count)):
            files.shard_file(self._folder, number).unlink(missing_ok=True)
        (self._folder / files.MANIFEST).unlink(missing_ok=True)

    def _add(self, text: str) -> None:
        """Add an event, given as JSON."""
        with self.lock:
            self._events.append(text)
            self._event_bytes += len(text)
            is_full = len(self._events) + len(self._tensors) >= _SHARD_ENTRIES
            if is_full or self._event_bytes >= _EVENT_BYTES:
                self._flush()

    def _flush_if_overdue(self) -> None:
        if time.monotonic() - self._flushed_at > _SHARD_SECONDS:
            self._flush()

    def _flush(self) -> None:
        """Write the waiting tensors and events as the next shard."""
        if self._is_forked():
            return
        if self._has_failed:
            raise WriteError(
                f"An earlier write to {self._folder} failed, so the capture has ended."
            )
        if self._tensors or self._events:
            text = bytearray(f"[{','.join(self._events)}]".encode())
            tensors = self._tensors | {files.EVENTS: torch.frombuffer(text, dtype=torch.uint8)}
            metadata = {"capture": self.shards.digest, "number": str(self.shard_count)}
            with self._replacing(files.shard_file(self._folder, self.shard_count)) as file:
                with outside_transforms():
                    import_extra("safetensors.torch", "disk").save_file(tensors, file, metadata)
                # safetensors ignores the umask. CIFS and WSL may not permit a chmod.
                with suppress(OSError):
                    shutil.copymode(self._folder / files.MANIFEST, file)
            self._tensors, self._events = {}, []
            self.shard_count, self._bytes, self._event_bytes = self.shard_count + 1, 0, 0
        self._flushed_at = time.monotonic()

    def _write_manifest(self, *, complete: bool) -> None:
        self.manifest = self.manifest | {"complete": complete, "shards": self.shard_count}
        with self._replacing(self._folder / files.MANIFEST) as file:
            file.write_text(json.dumps(self.manifest, indent=1), encoding="utf-8")

    @contextmanager
    def _replacing(self, file: Path) -> Iterator[Path]:
        """Write under another name and then rename, so that nobody finds half a file."""
        unfinished = file.with_name(file.name + ".partial")
        try:
            yield unfinished
            files.move_into_place(unfinished, file)
        except BaseException as error:
            self._has_failed = True
            unfinished.unlink(missing_ok=True)
            if not isinstance(error, Exception):
                raise
            raise WriteError(
                f"Cannot write {file}: {error}. The {self.shard_count} finished shards still load."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        """Flush first, since the pickle holds only the folder's path."""
        with self.lock:
            if not (self._is_closed or self._has_failed):
                self._flush()
        return super().__reduce__()


@lru_cache(maxsize=256)
def _strides(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


@cache
def _can_store(dtype: torch.dtype) -> bool:
    try:  # older releases of safetensors know fewer
        with outside_transforms(), outside_modes():
            sample = torch.empty(2, dtype=dtype, device="cpu") if dtype in DTYPES.values() else None
            import_extra("safetensors.torch", "disk").save({"sample": sample})
    except Exception:
        return False
    return True


_UNKNOWN = "lazy"


def _parameter_shapes(model: nn.Module) -> list[str]:
    """The shapes that identify a model. Names would not do, since `torch.compile` changes them."""
    return [
        _UNKNOWN if nn.parameter.is_lazy(each) else str(list(each.shape))
        for each in model.parameters()
    ]


def _other_shapes(stored: Sequence[str], shapes: Sequence[str]) -> str | None:
    """How the model that was captured differs from this one, in words, or `None`."""
    for number, (old, new) in enumerate(zip_longest(stored, shapes, fillvalue="absent")):
        if old != new and _UNKNOWN not in (old, new):
            return f"it is from another model, whose parameter {number} is {old}, and not {new}"
    return None
