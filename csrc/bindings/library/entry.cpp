// The steps that every call takes, which would be slow in Python. The library's entry.py says what
// each takes and returns. One build serves every GPU, and every version of Python and of torch.

#include <cstring>
#include <memory>
#include <string_view>

#include "bindings/library/torch_abi.h"
#include "host/interface.h"

namespace nvfp4 {
namespace {

struct Raised {};  // Python's error has been set.

template <class T>
T checked(T result, T failure = {}) {
  if (result == failure && PyErr_Occurred()) throw Raised();
  return result;
}

struct Release {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};

using Owned = std::unique_ptr<PyObject, Release>;

PyObject* new_reference(PyObject* object) {
  Py_IncRef(object);
  return object;
}

ssize_t length(PyObject* tuple) { return checked<ssize_t>(PyTuple_Size(tuple), -1); }

std::string_view bytes_of(PyObject* bytes) {
  char* data;
  ssize_t size;
  checked(PyBytes_AsStringAndSize(bytes, &data, &size), -1);
  return {data, size_t(size)};
}

template <class T>
T read(PyObject* bytes) {
  const std::string_view all = bytes_of(bytes);
  require(all.size() == sizeof(T), "the entry needs ", sizeof(T), " bytes, but has ", all.size());
  T value;
  std::memcpy(&value, all.data(), sizeof value);
  return value;
}

class Writer {
 public:
  Writer() { bytes_.reserve(1000); }

  template <class T>
  void add(const T* values, size_t count = 1) {
    bytes_.append(reinterpret_cast<const char*>(values), count * sizeof(T));
  }

  PyObject* finish() const { return PyBytes_FromStringAndSize(bytes_.data(), bytes_.size()); }

 private:
  std::string bytes_;
};

PyObject* tensor_type;

bool is_tensor(PyObject* object) {
  return PyType_IsSubtype(Owned(PyObject_Type(object)).get(), tensor_type);
}

void* address_of(PyObject* tensor) {
  if (tensor == &_Py_NoneStruct) return nullptr;
  require(is_tensor(tensor), "the entry needs a tensor or None for each address");
  void* address;
  torch::with_handle(tensor, [&](torch::Handle handle) { torch::get_data_ptr(handle, &address); });
  return address;
}

// Its sizes and then its strides follow it.
struct Traits {
  int32_t dtype, device_type, device_index;
  int32_t misalignment;  // In bytes, or -1 with no address.
  int64_t rank;
};

void add_traits(Writer& out, torch::Handle tensor) {
  Traits t;
  void* address;
  int64_t *sizes, *strides;
  torch::get_data_ptr(tensor, &address);
  torch::get_dtype(tensor, &t.dtype);
  torch::get_device_type(tensor, &t.device_type);
  torch::get_device_index(tensor, &t.device_index);
  torch::get_dim(tensor, &t.rank);
  torch::get_sizes(tensor, &sizes);
  torch::get_strides(tensor, &strides);
  t.misalignment = address ? int(reinterpret_cast<uintptr_t>(address) % 16) : -1;
  out.add(&t);
  out.add(sizes, t.rank);
  out.add(strides, t.rank);
}

PyObject* traits(PyObject* const* arguments) {
  Writer out;
  for (ssize_t i = 0, count = length(arguments[0]); i < count; ++i) {
    PyObject* const each = PyTuple_GetItem(arguments[0], i);
    if (is_tensor(each)) {
      torch::with_handle(each, [&](torch::Handle tensor) { add_traits(out, tensor); });
    } else {
      const int32_t no_dtype = each == &_Py_NoneStruct ? -1 : -2;
      out.add(&no_dtype);
    }
  }
  return out.finish();
}

PyObject* empty(PyObject* const* arguments) {
  const auto* t = reinterpret_cast<const Traits*>(bytes_of(arguments[0]).data());
  const auto* sizes = reinterpret_cast<const int64_t*>(t + 1);
  torch::Handle handle;
  if (torch::empty_strided.status(t->rank, sizes, sizes + t->rank, t->dtype, t->device_type,
                                  t->device_index, &handle)) {
    return PyObject_CallNoArgs(arguments[1]);
  }
  return torch::to_python(torch::OwnedTensor(handle).get());
}

PyObject* call(PyObject* const* arguments) {
  constexpr uint8_t kAbsent = 255;
  PyObject *const allocators = arguments[0], *const launch = arguments[4];
  const std::string_view addresses = bytes_of(arguments[1]), values = bytes_of(arguments[2]),
                         end = bytes_of(arguments[3]);

  const ssize_t count = length(allocators);
  Owned outputs(checked(PyTuple_New(count)));
  for (ssize_t i = 0; i < count; ++i) {
    PyTuple_SetItem(outputs.get(), i, checked(PyObject_CallNoArgs(PyTuple_GetItem(allocators, i))));
  }
  const Owned all(checked(PySequence_Concat(arguments[5], outputs.get())));
  const auto at = [&](uint8_t place) { return checked(PyTuple_GetItem(all.get(), place)); };

  Writer out;
  const Owned tensors(checked(PyTuple_New(addresses.size())));
  for (size_t i = 0; i < addresses.size(); ++i) {
    const uint8_t place = addresses[i];
    PyObject* const tensor = place == kAbsent ? &_Py_NoneStruct : at(place);
    const void* const address = address_of(tensor);
    out.add(&address);
    PyTuple_SetItem(tensors.get(), i, new_reference(tensor));
  }
  for (const uint8_t place : values) {
    const double value = place == kAbsent ? 1 : checked(PyFloat_AsDouble(at(place)), -1.0);
    out.add(&value);
  }
  out.add(end.data(), end.size());
  const Owned packed(checked(out.finish()));
  Py_DecRef(checked(PyObject_CallFunctionObjArgs(launch, packed.get(), tensors.get(), nullptr)));
  return count == 1 ? new_reference(PyTuple_GetItem(outputs.get(), 0)) : outputs.release();
}

PyObject* enqueue(PyObject* const* arguments) {
  const auto run = reinterpret_cast<decltype(&nvfp4_run)>(checked(PyLong_AsVoidPtr(arguments[0])));
  const void* call = bytes_of(arguments[1]).data();
  const auto decision = read<Nvfp4Decision>(arguments[2]);
  void* const workspace = address_of(arguments[3]);

  torch::Handle guard;
  torch::create_guard(decision.device, &guard);
  const torch::OwnedGuard restores_the_device(guard);
  cudaStream_t stream;
  torch::get_stream(decision.device, &stream);

  PyThreadState* const thread = PyEval_SaveThread();  // A launch waits if the GPU's queue is full.
  const char* const message = run(call, &decision, workspace, stream);
  PyEval_RestoreThread(thread);
  if (message) throw std::runtime_error(message);
  return new_reference(&_Py_NoneStruct);
}

template <PyObject* (*kStep)(PyObject* const*), ssize_t kArguments>
PyObject* for_python(const char* name) {
  static PyMethodDef method{name, [](PyObject*, PyObject* const* arguments, ssize_t count) {
                              try {
                                require(count == kArguments, "the entry needs ", kArguments,
                                        " arguments, but has ", count);
                                return kStep(arguments);
                              } catch (const Raised&) {
                              } catch (const std::exception& error) {
                                PyErr_SetString(PyExc_RuntimeError, error.what());
                              }
                              return static_cast<PyObject*>(nullptr);
                            }};
  return PyCFunction_NewEx(&method, nullptr, nullptr);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] PyObject* nvfp4_entry(PyObject* torch_tensor) {
  tensor_type = torch_tensor;
  return Py_BuildValue("NNNN", for_python<traits, 1>("traits"), for_python<empty, 2>("empty"),
                       for_python<call, 6>("call"), for_python<enqueue, 4>("enqueue"));
}

}  // namespace nvfp4
