"""liblorabake through ctypes, as an app would call it."""

import ctypes as c
import json
import os
from contextlib import ExitStack
from typing import NamedTuple

from lorabake import LorabakeError

ROUNDINGS = ("auto", "nearest", "stochastic")
Progress = c.CFUNCTYPE(c.c_bool, c.c_char_p, c.c_uint64, c.c_uint64, c.c_void_p)


class Tensor(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        ("type", c.c_char_p),
        ("n_dims", c.c_size_t),
        ("shape", c.c_int64 * 8),
        ("data", c.c_char_p),
        ("size", c.c_size_t),
    )


class Use(c.Structure):
    _fields_ = (("adapter", c.c_void_p), ("strength", c.c_float))


class ModelOptions(c.Structure):
    _fields_ = (
        ("struct_size", c.c_size_t),
        ("layout_path", c.c_char_p),
        ("role", c.c_char_p),
        ("metadata", c.POINTER(c.c_char_p)),
        ("config", c.c_char_p),
        ("with_other_shards", c.c_int64),
    )


class MergeOptions(c.Structure):
    _fields_ = (
        ("struct_size", c.c_size_t),
        ("rounding", c.c_int32),
        ("skip_unmatched", c.c_int32),
        ("imatrix_path", c.c_char_p),
        ("roles", c.POINTER(c.c_char_p)),
    )


class RunOptions(c.Structure):
    _fields_ = (
        ("struct_size", c.c_size_t),
        ("threads", c.c_int32),
        ("progress", Progress),
        ("user_data", c.c_void_p),
        ("backend", c.c_char_p),
    )


class Outcome(NamedTuple):
    data: dict[str, bytes]
    touched: list[str]
    unmatched: list[tuple[int, str, str]]
    warnings: list[str]
    progress: list[tuple[int, int]]
    family: str
    report: dict | None  # if it was measured


class Library:
    def __init__(self, path):
        self._library = c.CDLL(str(path))

    def status_names(self, count):
        return [self._text("status_name", status) for status in range(count)]

    def version(self):
        return self._text("version")

    def merge(self, model, adapters, *, tensors=None, in_place=False, output=None, overwrite=False, **options):
        """Binds `(adapter, strength)` pairs; then applies them to `tensors`, or writes the `output`.

        An adapter is a path, or `(tensors, metadata)`. The model is a path, or tensors. Tensors are `Stored`, by name.
        """
        progress = []
        cancels_at = options.pop("cancels_at", None)
        is_measured = options.pop("is_measured", False)
        meanwhile = options.pop("meanwhile", lambda: None)

        def go_on(_tensor, done, total, _user_data):
            progress.append((done, total))
            meanwhile()
            return len(progress) != cancels_at

        callback = Progress(go_on)
        run = _options(RunOptions, options.pop("threads", 0), callback)
        with ExitStack() as handles:
            family, merge = self._bind(handles, model, adapters, **options)
            data = {name: self._apply(merge, name, stored, in_place, run) for name, stored in (tensors or {}).items()}
            if output is not None:
                self._call("merge_write", merge, os.fsencode(output), c.c_bool(overwrite), run)
            use, reason = c.c_size_t(), c.c_char_p()
            keys = self._list("merge_unmatched", merge, c.byref(use), c.byref(reason))
            unmatched = [(use.value, key, reason.value.decode()) for key in keys]
            touched, warnings = (list(self._list(f"merge_{kind}", merge)) for kind in ("touched", "warning"))
            report = self._measure(handles, merge, run) if is_measured else None
        return Outcome(data, touched, unmatched, warnings, progress, family, report)

    def _bind(self, handles, model, adapters, rounding="auto", skip_unmatched=False, imatrix=None, **of_model):
        options = _model_options(**of_model)
        if isinstance(model, dict):
            handle = self._new(handles, "model_create", *_array(model), options)
        else:
            handle = self._new(handles, "model_open", os.fsencode(model), options)
        uses = (Use * len(adapters))(*((self._adapter(handles, source), strength) for source, strength in adapters))
        options = _options(MergeOptions, ROUNDINGS.index(rounding), skip_unmatched, imatrix and os.fsencode(imatrix))
        merge = self._new(handles, "merge_create", handle, uses, c.c_size_t(len(uses)), options)
        return self._text("model_family", handle), merge

    def _measure(self, handles, merge, run):
        """The report's JSON, which its lists must agree with."""
        report, kept, noise, verdict = c.c_void_p(), c.c_double(), c.c_double(), c.c_char_p()
        self._call("merge_measure", merge, run, c.byref(report))
        handles.callback(self._library.lorabake_report_free, report)
        whole = json.loads(self._text("report_json", report))
        names = self._list("report_adapter", report, c.byref(kept), c.byref(verdict))
        adapters = [(name, kept.value, verdict.value.decode()) for name in names]
        assert adapters == [(one["name"], one["kept"], one["verdict"]) for one in whole["adapters"]]
        names = self._list("report_tensor", report, c.byref(kept), c.byref(noise))
        tensors = [(name, kept.value, noise.value) for name in names]
        assert tensors == [(one["name"], one["kept"], one["noise"]) for one in whole["tensors"]]
        assert list(self._list("report_warning", report)) == whole["warnings"]
        return whole

    def _adapter(self, handles, source):
        if not isinstance(source, tuple):
            return self._new(handles, "adapter_open", os.fsencode(source))
        tensors, metadata = source
        return self._new(handles, "adapter_create", b"fed", *_array(tensors), _entries(metadata))

    def _apply(self, merge, name, stored, in_place, run):
        source = _tensor(name, stored)
        destination = c.create_string_buffer(stored.data if in_place else b"", source.size)
        if in_place:
            source.data = c.cast(destination, c.c_char_p)
        self._call("merge_apply", merge, c.byref(source), destination, c.c_size_t(source.size), run)
        return destination.raw

    def _new(self, handles, function, *arguments):
        handle = c.c_void_p()
        self._call(function, *arguments, c.byref(handle))
        handles.callback(self._library[f"lorabake_{function.partition('_')[0]}_free"], handle)
        return handle

    def _call(self, function, *arguments):
        if status := self._library[f"lorabake_{function}"](*arguments):
            raise LorabakeError(self._text("status_name", status), self._text("last_error"))

    def _text(self, name, *arguments):
        function = self._library[f"lorabake_{name}"]
        function.restype = c.c_char_p
        text = function(*arguments)
        return None if text is None else text.decode()

    def _list(self, function, handle, *more):
        index = 0
        while (item := self._text(function, handle, c.c_size_t(index), *more)) is not None:
            yield item
            index += 1


def without_data(tensors):
    """A number stands for bytes that the library is not given."""
    return {name: stored._replace(data=len(stored.data)) for name, stored in tensors.items()}


def _options(kind, *fields):
    return c.byref(kind(c.sizeof(kind), *fields))


def _model_options(layout=None, role=None, metadata=None, config=None, with_other_shards=False):
    metadata, config = metadata and _entries(metadata), config and json.dumps(config).encode()
    texts = (layout and os.fsencode(layout), role and role.encode(), metadata, config)
    return _options(ModelOptions, *texts, with_other_shards)


def _entries(metadata):
    texts = [
        (text if isinstance(text, str) else json.dumps(text)).encode() for entry in metadata.items() for text in entry
    ]
    return (c.c_char_p * (len(texts) + 1))(*texts)


def _tensor(name, stored):
    data, size = (None, stored.data) if isinstance(stored.data, int) else (stored.data, len(stored.data))
    return Tensor(name.encode(), stored.type.encode(), stored.values.ndim, stored.values.shape, data, size)


def _array(tensors):
    return (Tensor * len(tensors))(*(_tensor(*entry) for entry in tensors.items())), c.c_size_t(len(tensors))
