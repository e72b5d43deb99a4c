// Python's objects and errors, as C++ would have them.
#pragma once

#include <cstring>
#include <memory>
#include <string_view>

#include "bindings/library/python_abi.h"
#include "host/error.h"

namespace nvfp4 {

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

inline Owned owned(PyObject* result) { return Owned(checked(result)); }

inline PyObject* new_reference(PyObject* object) {
  Py_IncRef(object);
  return object;
}

inline ssize_t length(PyObject* tuple) { return checked<ssize_t>(PyTuple_Size(tuple), -1); }

inline PyObject* item(PyObject* tuple, ssize_t index) {
  return checked(PyTuple_GetItem(tuple, index));
}

template <class... Arguments>
Owned invoke(PyObject* function, Arguments... arguments) {
  return owned(PyObject_CallFunctionObjArgs(function, arguments..., nullptr));
}

inline std::string_view bytes_of(PyObject* bytes) {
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

}  // namespace nvfp4
