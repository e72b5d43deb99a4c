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

Owned owned(PyObject* result) { return Owned(checked(result)); }

PyObject* new_reference(PyObject* object) {
  Py_IncRef(object);
  return object;
}

ssize_t length(PyObject* tuple) { return checked<ssize_t>(PyTuple_Size(tuple), -1); }

PyObject* item(PyObject* tuple, ssize_t index) { return checked(PyTuple_GetItem(tuple, index)); }

template <class... Arguments>
Owned invoke(PyObject* function, Arguments... arguments) {
  return owned(PyObject_CallFunctionObjArgs(function, arguments..., nullptr));
}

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

  Owned finish() const { return owned(PyBytes_FromStringAndSize(bytes_.data(), bytes_.size())); }

 private:
  std::string bytes_;
};

PyObject* tensor_type;

bool is_tensor(PyObject* object) {
  return PyType_IsSubtype(Owned(PyObject_Type(object)).get(), tensor_type);
}

void* address_of(PyObject* tensor) {
  require(is_tensor(tensor), "the entry needs a tensor from an allocator");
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

void add_traits(Writer& out, torch::Handle tensor, const void* address) {
  Traits t;
  int64_t *sizes, *strides;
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

// An argument or an output of a call. Only a tensor has an address.
struct Place {
  PyObject* object;
  void* address;
};

constexpr uint8_t kAbsent = 255;

class Places {
 public:
  // Reads each tensor once, for both its address and its traits.
  Places(PyObject* arguments, Writer& traits) {
    for (ssize_t i = 0, count = length(arguments); i < count; ++i) {
      Place place{item(arguments, i)};
      if (place.object != &_Py_NoneStruct && is_tensor(place.object)) {
        torch::with_handle(place.object, [&](torch::Handle tensor) {
          torch::get_data_ptr(tensor, &place.address);
          add_traits(traits, tensor, place.address);
        });
      } else {
        const int32_t no_dtype = place.object == &_Py_NoneStruct ? -1 : -2;
        traits.add(&no_dtype);
      }
      add(place);
    }
  }

  void add(Place place) {
    require(count_ < std::size(all_), "the entry has room for ", std::size(all_), " places");
    all_[count_++] = place;
  }

  // A place past the last holds None.
  Place operator[](uint8_t i) const { return i < count_ ? all_[i] : Place{&_Py_NoneStruct}; }
  Place last() const { return (*this)[count_ - 1]; }

 private:
  Place all_[32];
  size_t count_ = 0;
};

PyObject* traits(PyObject* const* arguments) {
  Writer out;
  const Places places(arguments[0], out);
  return out.finish().release();
}

// The Place holds a new reference.
Place allocate(PyObject* traits, PyObject* plainly) {
  const auto* t = reinterpret_cast<const Traits*>(bytes_of(traits).data());
  const auto* sizes = reinterpret_cast<const int64_t*>(t + 1);
  torch::Handle handle;
  if (torch::empty_strided.status(t->rank, sizes, sizes + t->rank, t->dtype, t->device_type,
                                  t->device_index, &handle)) {
    Owned tensor = invoke(plainly);
    void* const address = address_of(tensor.get());
    return {tensor.release(), address};
  }
  const torch::OwnedTensor tensor(handle);
  void* address;
  torch::get_data_ptr(handle, &address);
  return {checked(torch::to_python(handle)), address};
}

PyObject* empty(PyObject* const* arguments) { return allocate(arguments[0], arguments[1]).object; }

// The fields of entry.py's Kind and Filling.
enum KindField { kOutputs, kAddresses, kValues, kEnd, kLaunch, kFilling };
enum FillingField { kSpans, kRefuse, kMarkChanged };

void prepare_to_fill(PyObject* filling, const Places& places) {
  const std::string_view all = bytes_of(item(filling, kSpans));
  const auto* spans = reinterpret_cast<const int64_t*>(all.data());
  const auto out = reinterpret_cast<intptr_t>(places.last().address);
  const size_t inputs = all.size() / sizeof *spans - 1;
  for (size_t i = 0; i < inputs && spans[inputs]; ++i) {
    const intptr_t ahead = reinterpret_cast<intptr_t>(places[i].address) - out;
    if (spans[i] && -spans[i] < ahead && ahead < spans[inputs]) {
      invoke(item(filling, kRefuse), owned(PyLong_FromSize_t(i)).get());
    }
  }
  invoke(item(filling, kMarkChanged), places.last().object);
}

void launch(PyObject* kind, const Places& places) {
  const std::string_view addresses = bytes_of(item(kind, kAddresses));
  const Owned tensors = owned(PyTuple_New(addresses.size()));
  Writer out;
  for (size_t i = 0; i < addresses.size(); ++i) {
    const Place place = places[addresses[i]];
    require(place.address || place.object == &_Py_NoneStruct || is_tensor(place.object),
            "the entry needs a tensor or None for each address");
    out.add(&place.address);
    PyTuple_SetItem(tensors.get(), i, new_reference(place.object));
  }
  for (const uint8_t i : bytes_of(item(kind, kValues))) {
    const double value = i == kAbsent ? 1 : checked(PyFloat_AsDouble(places[i].object), -1.0);
    out.add(&value);
  }
  const std::string_view end = bytes_of(item(kind, kEnd));
  out.add(end.data(), end.size());
  invoke(item(kind, kLaunch), out.finish().get(), tensors.get());
}

PyObject* run(PyObject* kind, Places& places) {
  if (PyObject* const filling = item(kind, kFilling); filling != &_Py_NoneStruct) {
    prepare_to_fill(filling, places);
    launch(kind, places);
    return new_reference(places.last().object);
  }
  PyObject* const wanted = item(kind, kOutputs);
  const ssize_t count = length(wanted);
  Owned outputs = owned(PyTuple_New(count));
  for (ssize_t i = 0; i < count; ++i) {
    const Place made = allocate(item(item(wanted, i), 0), item(item(wanted, i), 1));
    PyTuple_SetItem(outputs.get(), i, made.object);
    places.add(made);
  }
  launch(kind, places);
  return count == 1 ? new_reference(places.last().object) : outputs.release();
}

PyObject* call(PyObject* const* arguments) {
  PyObject *const kinds = arguments[0], *const work_out = arguments[1], *const given = arguments[3];
  Writer traits;
  Places places = [&] {
    try {
      return Places(given, traits);
    } catch (const std::exception&) {
      invoke(work_out, given);  // It can say which tensor is sparse or nested, and so unreadable.
      throw;
    }
  }();
  const Owned options = owned(PyObject_GetItem(given, arguments[2]));
  const Owned key = owned(PyTuple_Pack(3, work_out, traits.finish().get(), options.get()));
  PyObject* const known = checked(PyDict_GetItemWithError(kinds, key.get()));
  const Owned kind = known ? Owned(new_reference(known)) : invoke(work_out, given);
  if (!known) checked(PyDict_SetItem(kinds, key.get(), kind.get()), -1);
  return PyCallable_Check(kind.get()) ? invoke(kind.get(), given).release()
                                      : run(kind.get(), places);
}

PyObject* enqueue(PyObject* const* arguments) {
  const auto run = reinterpret_cast<decltype(&nvfp4_run)>(checked(PyLong_AsVoidPtr(arguments[0])));
  PyObject *const decided = arguments[1], *const decide = arguments[2],
                  *const packed = arguments[3];
  if (!checked<ssize_t>(PyList_Size(decided), -1)) invoke(decide, packed);
  PyObject* const first = checked(PyList_GetItem(decided, 0));
  const auto decision = read<Nvfp4Decision>(item(first, 0));
  const Owned scratch = decision.workspace_bytes ? invoke(item(first, 1)) : nullptr;
  void* const workspace = scratch ? address_of(scratch.get()) : nullptr;
  const void* call = bytes_of(packed).data();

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
                       for_python<call, 4>("call"), for_python<enqueue, 5>("enqueue"));
}

}  // namespace nvfp4
