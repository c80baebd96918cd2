"""Runs a SavedModel through the C++ loader that TensorFlow Serving calls, without importing TensorFlow or Keras.

`Session` is the loader. `LoaderProcess` runs one in a child process, for callers that have imported TensorFlow. Neither
is the server: there is no REST, batching or warm-up.
"""

import ctypes
import importlib.util
import os
import pickle
import subprocess
import sys
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
from google.protobuf import empty_pb2, unknown_fields

# The variables that launch/serve.sh sets. TensorFlow reads them when it is loaded.
SERVER_ENVIRONMENT = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1"}

_FLOAT_DTYPE = 1
_STRING_DTYPE = 7
_STRING_SIZE = 24  # sizeof(TF_TString)
# Field numbers in meta_graph.proto.
_SIGNATURES_FIELD = 5
_INPUTS_FIELD = 1
_OUTPUTS_FIELD = 2
_TENSOR_NAME_FIELD = 1


class _Output(ctypes.Structure):
    _fields_ = [("operation", c_void_p), ("index", c_int)]


class _Buffer(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("length", c_size_t), ("deallocator", c_void_p)]


# The result type and then the argument types of each function.
_PROTOTYPES = {
    "TF_NewStatus": [c_void_p],
    "TF_DeleteStatus": [None, c_void_p],
    "TF_GetCode": [c_int, c_void_p],
    "TF_Message": [c_char_p, c_void_p],
    "TF_NewGraph": [c_void_p],
    "TF_NewSessionOptions": [c_void_p],
    "TF_NewBuffer": [POINTER(_Buffer)],
    "TF_LoadSessionFromSavedModel": [c_void_p, c_void_p, c_void_p, c_char_p, c_void_p, c_int, *[c_void_p] * 3],
    "TF_GraphOperationByName": [c_void_p, c_void_p, c_char_p],
    "TF_AllocateTensor": [c_void_p, c_int, c_void_p, c_int, c_size_t],
    "TF_DeleteTensor": [None, c_void_p],
    "TF_TensorData": [c_void_p, c_void_p],
    "TF_TensorType": [c_int, c_void_p],
    "TF_TensorByteSize": [c_size_t, c_void_p],
    "TF_TensorElementCount": [c_int64, c_void_p],
    "TF_NumDims": [c_int, c_void_p],
    "TF_Dim": [c_int64, c_void_p, c_int],
    "TF_StringInit": [None, c_void_p],
    "TF_StringCopy": [None, c_void_p, c_char_p, c_size_t],
    "TF_StringDealloc": [None, c_void_p],
    "TF_StringGetDataPointer": [c_void_p, c_void_p],
    "TF_StringGetSize": [c_size_t, c_void_p],
    "TF_SessionRun": [None, *[c_void_p] * 4, c_int, c_void_p, c_void_p, c_int, c_void_p, c_int, c_void_p, c_void_p],
}


class Session:
    """A loaded SavedModel whose inputs are strings. `run` is thread-safe."""

    def __init__(self, version_directory):
        self._library = _load_library()
        self._graph = self._library.TF_NewGraph()
        buffer = self._library.TF_NewBuffer()
        options = self._library.TF_NewSessionOptions()
        tags = (c_char_p * 1)(b"serve")
        self._session = self._call_with_status(
            "TF_LoadSessionFromSavedModel", options, None, os.fsencode(version_directory), tags, 1, self._graph, buffer
        )
        meta_graph = ctypes.string_at(buffer.contents.data, buffer.contents.length)
        # This library includes XLA, and the server does not.
        if b"_XlaMustCompile\x12\x02\x28\x01" in meta_graph:
            raise RuntimeError("The graph requires XLA.")
        self._signatures = _read_map(meta_graph, _SIGNATURES_FIELD)

    def run(self, signature_name, **inputs):
        """Returns the outputs by name, or raises `RuntimeError` with the session's message."""
        input_names, input_ports = self._get_ports(signature_name, _INPUTS_FIELD)
        output_names, output_ports = self._get_ports(signature_name, _OUTPUTS_FIELD)
        feeds = (c_void_p * len(input_names))(*(self._create_tensor(inputs[name]) for name in input_names))
        results = (c_void_p * len(output_names))()
        try:
            feed_arguments = (input_ports, feeds, len(feeds))
            fetch_arguments = (output_ports, results, len(results))
            self._call_with_status(
                "TF_SessionRun", self._session, None, *feed_arguments, *fetch_arguments, None, 0, None
            )
            return {name: self._read_tensor(tensor) for name, tensor in zip(output_names, results)}
        finally:
            for tensor in feeds:
                for address in self._get_string_addresses(tensor):
                    self._library.TF_StringDealloc(address)
            for tensor in filter(None, [*feeds, *results]):
                self._library.TF_DeleteTensor(tensor)

    def _call_with_status(self, function_name, *arguments):
        status = self._library.TF_NewStatus()
        try:
            result = getattr(self._library, function_name)(*arguments, status)
            if self._library.TF_GetCode(status):
                raise RuntimeError(self._library.TF_Message(status).decode(errors="replace"))
            return result
        finally:
            self._library.TF_DeleteStatus(status)

    def _get_ports(self, signature_name, field_number):
        tensor_infos = _read_map(self._signatures[signature_name], field_number)
        ports = []
        for tensor_info in tensor_infos.values():
            operation_name, index = _read_field(tensor_info, _TENSOR_NAME_FIELD)[0].rsplit(b":", 1)
            ports.append(_Output(self._library.TF_GraphOperationByName(self._graph, operation_name), int(index)))
        return list(tensor_infos), (_Output * len(ports))(*ports)

    def _create_tensor(self, value):
        array = np.array(value, object)
        shape = (c_int64 * array.ndim)(*array.shape)
        tensor = self._library.TF_AllocateTensor(_STRING_DTYPE, shape, array.ndim, array.size * _STRING_SIZE)
        for address, item in zip(self._get_string_addresses(tensor), array.flat):
            self._library.TF_StringInit(address)
            self._library.TF_StringCopy(address, item, len(item))
        return tensor

    def _read_tensor(self, tensor):
        library = self._library
        shape = [library.TF_Dim(tensor, axis) for axis in range(library.TF_NumDims(tensor))]
        if library.TF_TensorType(tensor) == _FLOAT_DTYPE:
            data = ctypes.string_at(library.TF_TensorData(tensor), library.TF_TensorByteSize(tensor))
            return np.frombuffer(data, np.float32).reshape(shape)
        if library.TF_TensorType(tensor) != _STRING_DTYPE:
            raise RuntimeError(f"An output has DataType {library.TF_TensorType(tensor)}; expected float32 or string.")
        items = [
            ctypes.string_at(library.TF_StringGetDataPointer(address), library.TF_StringGetSize(address))
            for address in self._get_string_addresses(tensor)
        ]
        return np.array(items, object).reshape(shape)

    def _get_string_addresses(self, tensor):
        start = self._library.TF_TensorData(tensor) or 0
        return range(start, start + self._library.TF_TensorElementCount(tensor) * _STRING_SIZE, _STRING_SIZE)


class LoaderProcess:
    """A context manager with the `run` method of a `Session` in a child process."""

    def __init__(self, version_directory):
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        arguments = [sys.executable, "-P", __file__, version_directory]
        self._process = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def run(self, signature_name, **inputs):
        pickle.dump((signature_name, inputs), self._process.stdin)
        self._process.stdin.flush()
        result = pickle.load(self._process.stdout)
        if isinstance(result, RuntimeError):
            raise result
        return result


def read_memory(pid, name):
    """Returns a field of the Linux process status in bytes: VmRSS is the resident size, and VmHWM is its peak."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields[name].split()[0]) * 1024


def merge_requests(requests):
    """Concatenates `few_shot` requests as a server does: each is padded with its own first entry."""
    merged = {}
    for name in requests[0]:
        tensors = [request[name] for request in requests]
        width = max(len(rows[0]) for rows in tensors)
        merged[name] = [[*row, *[rows[0][0]] * (width - len(row))] for rows in tensors for row in rows]
    return merged


def _load_library():
    os.environ.update(SERVER_ENVIRONMENT)
    directory = Path(importlib.util.find_spec("tensorflow").submodule_search_locations[0])
    ctypes.CDLL(directory / "libtensorflow_framework.so.2", ctypes.RTLD_GLOBAL | os.RTLD_LAZY)
    library = ctypes.CDLL(directory / "libtensorflow_cc.so.2", ctypes.RTLD_GLOBAL | os.RTLD_LAZY)
    for name, (result_type, *argument_types) in _PROTOTYPES.items():
        getattr(library, name).restype = result_type
        getattr(library, name).argtypes = argument_types
    return library


def _read_field(message, field_number):
    """Returns the values of one protobuf field. The generated classes cannot be imported without TensorFlow."""
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [field.data for field in fields if field.field_number == field_number]


def _read_map(message, field_number):
    entries = _read_field(message, field_number)
    return {_read_field(entry, 1)[0].decode(): _read_field(entry, 2)[0] for entry in entries}


def _serve_requests(version_directory):
    session = Session(version_directory)
    assert not {"tensorflow", "keras"} & set(sys.modules)
    while sys.stdin.buffer.peek():
        signature_name, inputs = pickle.load(sys.stdin.buffer)
        try:
            result = session.run(signature_name, **inputs)
        except RuntimeError as error:
            result = error
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve_requests(sys.argv[1])
