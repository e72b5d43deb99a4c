// What the entry uses of torch's stable C ABI, which torch/csrc/inductor/aoti_torch/c/shim.h and
// torch/csrc/stable/c/shim.h declare. It is looked up in the torch that the process has loaded.
#pragma once

#include <dlfcn.h>

#include <memory>

#include "bindings/library/python_abi.h"
#include "host/error.h"

namespace nvfp4::torch {

inline void* find(const char* library, const char* name) {
  void* const loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return loaded ? dlsym(loaded, name) : nullptr;
}

template <class... Arguments>
struct Function {
  const char* name;
  const char* library = "libtorch_cpu.so";
  void* address = find(library, name);

  int32_t status(Arguments... arguments) const {
    return reinterpret_cast<int32_t (*)(Arguments...)>(address)(arguments...);
  }

  void operator()(Arguments... arguments) const {
    require(address, library, " must have ", name);
    require(status(arguments...) == 0, name, " failed");
  }
};

using Handle = void*;

inline const Function<Handle, void**> get_data_ptr{"aoti_torch_get_data_ptr"};
inline const Function<Handle, int32_t*> get_dtype{"aoti_torch_get_dtype"};
inline const Function<Handle, int32_t*> get_device_type{"aoti_torch_get_device_type"};
inline const Function<Handle, int32_t*> get_device_index{"aoti_torch_get_device_index"};
inline const Function<Handle, int64_t*> get_dim{"aoti_torch_get_dim"};
inline const Function<Handle, int64_t**> get_sizes{"aoti_torch_get_sizes"};
inline const Function<Handle, int64_t**> get_strides{"aoti_torch_get_strides"};
inline const Function<int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, Handle*>
    empty_strided{"aoti_torch_empty_strided"};
inline const Function<Handle> delete_tensor{"aoti_torch_delete_tensor_object"};
inline const Function<PyObject*, Handle*> from_pyobject{"torch_tensor_from_pyobject"};
inline const Function<Handle, PyObject*, PyObject**> to_pyobject{"torch_tensor_to_pyobject"};

inline constexpr char kCuda[] = "libtorch_cuda.so";
inline const Function<int32_t, Handle*> create_guard{"aoti_torch_create_cuda_guard", kCuda};
inline const Function<Handle> delete_guard{"aoti_torch_delete_cuda_guard", kCuda};
inline const Function<int32_t, cudaStream_t*> get_stream{"aoti_torch_get_current_cuda_stream",
                                                         kCuda};

template <const Function<Handle>& kDelete>
struct Deleter {
  void operator()(Handle handle) const { kDelete.status(handle); }
};

using OwnedTensor = std::unique_ptr<void, Deleter<delete_tensor>>;
using OwnedGuard = std::unique_ptr<void, Deleter<delete_guard>>;

// The stable ABI has converted to and from Python since torch 2.14. In every release before that,
// a handle points to an at::Tensor, whose only member is the pointer that Python calls `_cdata`.
template <class Action>
void with_handle(PyObject* tensor, Action action) {
  if (from_pyobject.address) {
    Handle handle;
    from_pyobject(tensor, &handle);
    return action(OwnedTensor(handle).get());
  }
  static PyObject* const name = PyUnicode_InternFromString("_cdata");
  PyObject* const number = PyObject_GetAttr(tensor, name);
  require(number, "a tensor must have _cdata");
  void* member = PyLong_AsVoidPtr(number);
  Py_DecRef(number);
  action(&member);
}

inline PyObject* to_python(Handle handle) {
  PyObject* tensor;
  if (to_pyobject.address) {
    to_pyobject(handle, nullptr, &tensor);
    return tensor;
  }
  static void* const wrap = find("libtorch_python.so", "_Z16THPVariable_WrapRKN2at10TensorBaseE");
  require(wrap, "libtorch_python.so must have THPVariable_Wrap");
  return reinterpret_cast<PyObject* (*)(Handle)>(wrap)(handle);
}

}  // namespace nvfp4::torch
