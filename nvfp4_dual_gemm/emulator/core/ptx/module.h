// The top level of a PTX file: its variables, and where its functions are.
#pragma once

#include <map>

#include "ptx/tokens.h"

namespace emu {

struct Dim3 {
  u32 x = 0, y = 0, z = 0;

  u64 volume() const { return u64{x} * y * z; }
  Dim3 point(u64 index) const { return {u32(index % x), u32(index / x % y), u32(index / x / y)}; }
  bool operator!=(const Dim3& other) const { return x != other.x || y != other.y || z != other.z; }
};

struct Variable {
  std::string_view space, name;
  u64 bytes = 0;  // Zero for dynamic shared memory.
  u64 alignment = 0;
  u64 element_bytes = 0;
  std::vector<u64> initial;      // One for each element.
  bool holds_addresses = false;  // In its initialiser, which is not implemented.
  u64 address = 0;               // Of a .global or .const variable, once loaded.
};

struct Function {
  bool is_kernel = false;
  std::vector<Variable> results, parameters;
  Dim3 max_threads, required_threads, required_cluster;  // Zeros where the directive is absent.
  u64 min_ctas_per_sm = 1;
  Cursor body;
};

struct Module {
  explicit Module(std::string ptx);
  Module(const Module&) = delete;  // Everything below points into `source`.

  std::string source;
  std::vector<Token> tokens;
  std::map<std::string_view, Function> functions;  // Those with a body.
  std::map<std::string_view, Variable> variables;
  std::map<u64, std::string_view> files;
};

int type_bits(std::string_view directive);  // 32 for ".f32", 1 for ".pred", 0 for no type.
bool is_state_space(std::string_view directive);
Variable parse_variable(Cursor& cursor);  // From the state space up to the semicolon or comma.

}  // namespace emu
