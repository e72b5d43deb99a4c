// What a source defines so that `api.call` can run it: one function, with its arguments by name.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

namespace emu {

// The structures mirror binding.py.
struct Tensor {
  void* data;
  const char* dtype;  // As torch prints it, without "torch.".
  int device, rank;
  int64_t sizes[6], strides[6];

  template <class View>
  View as() const {  // For a structure with these same fields, such as nvfp4::TensorView.
    View view{data, dtype, device, rank};
    std::memcpy(view.sizes, sizes, sizeof sizes);
    std::memcpy(view.strides, strides, sizeof strides);
    return view;
  }
};

struct Argument {
  enum Kind { kTensor, kInteger, kReal, kText };
  const char* name;
  Kind kind;
  Tensor tensor;
  int64_t integer;
  double real;
  const char* text;
};

// An argument that is None in Python is absent here. Asking for one that is absent throws.
struct Arguments {
  const Argument* list;
  int count;

  bool has(const char* name) const { return find(name); }
  const Tensor& tensor(const char* name) const { return get(name, Argument::kTensor).tensor; }
  int64_t integer(const char* name) const { return get(name, Argument::kInteger).integer; }
  double real(const char* name) const { return get(name, Argument::kReal).real; }
  const char* text(const char* name) const { return get(name, Argument::kText).text; }

  template <class Element = void>
  Element* pointer(const char* name) const {  // Null if the tensor is absent.
    return has(name) ? static_cast<Element*>(tensor(name).data) : nullptr;
  }

 private:
  const Argument* find(const char* name) const {
    for (int i = 0; i < count; ++i) {
      if (!std::strcmp(list[i].name, name)) return &list[i];
    }
    return nullptr;
  }

  const Argument& get(const char* name, Argument::Kind kind) const {
    static constexpr const char* kKinds[] = {"a tensor", "an int", "a float", "a str"};
    const Argument* found = find(name);
    if (found && found->kind == kind) return *found;
    throw std::runtime_error(std::string(name) + " must be " + kKinds[kind] + ", but is " +
                             (found ? kKinds[found->kind] : "absent"));
  }
};

}  // namespace emu

extern "C" __attribute__((visibility("default"))) void emulator_entry(const emu::Arguments&);
