// Reads a call's tensors, and makes its outputs.
#pragma once

#include "bindings/library/python.h"
#include "bindings/library/torch_abi.h"

namespace nvfp4 {

inline PyObject* tensor_type;

inline bool is_tensor(PyObject* object) {
  return PyType_IsSubtype(Owned(PyObject_Type(object)).get(), tensor_type);
}

inline void* address_of(PyObject* tensor) {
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

inline void add_traits(Writer& out, torch::Handle tensor, const void* address) {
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

inline constexpr uint8_t kAbsent = 255;  // As a place.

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

// The Place holds a new reference.
inline Place allocate(PyObject* traits, PyObject* plainly) {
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

}  // namespace nvfp4
