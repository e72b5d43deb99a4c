#include "ptx/module.h"

#include <cstdlib>

namespace emu {
namespace {

std::vector<Variable> parse_parameters(Cursor& cursor) {
  std::vector<Variable> parameters;
  if (!cursor.accept("(")) return parameters;
  while (!cursor.accept(")")) {
    parameters.push_back(parse_variable(cursor));
    cursor.accept(",");
  }
  return parameters;
}

Dim3 parse_extents(Cursor& cursor) {
  Dim3 extents{u32(cursor.number()), 1, 1};
  if (cursor.accept(",")) extents.y = cursor.number();
  if (cursor.accept(",")) extents.z = cursor.number();
  return extents;
}

void parse_function(Cursor& cursor, Module& module) {
  Function function;
  function.is_kernel = cursor.take() == ".entry";
  function.results = parse_parameters(cursor);
  const std::string_view name = cursor.take();
  function.parameters = parse_parameters(cursor);
  while (cursor.peek() != "{") {
    const std::string_view directive = cursor.take();
    if (directive == ";") return;  // Only a prototype.
    if (directive == ".pragma") cursor.skip_line();
    if (directive == ".maxntid") function.max_threads = parse_extents(cursor);
    if (directive == ".minnctapersm") function.min_ctas_per_sm = cursor.number();
    if (directive == ".reqntid") function.required_threads = parse_extents(cursor);
    if (directive == ".reqnctapercluster") function.required_cluster = parse_extents(cursor);
  }
  function.body = cursor;
  cursor.skip_block();
  module.functions[name] = function;
}

}  // namespace

int type_bits(std::string_view directive) {
  if (directive == ".pred") return 1;
  const size_t digits = directive.find_first_not_of(".bfsu");
  if (digits == directive.npos || !is_number(directive.substr(digits))) return 0;
  const int bits = std::atoi(std::string(directive.substr(digits)).c_str());
  return directive.find("x2") == directive.npos ? bits : 2 * bits;
}

bool is_state_space(std::string_view directive) {
  return directive == ".global" || directive == ".const" || directive == ".shared" ||
         directive == ".local" || directive == ".param";
}

Variable parse_variable(Cursor& cursor) {
  Variable variable;
  if (!is_state_space(cursor.peek())) cursor.reject();
  variable.space = cursor.take();
  bool is_pointer = false;  // After .ptr, an alignment is that of the target.
  while (cursor.peek().substr(0, 1) == ".") {
    const std::string_view directive = cursor.take();
    if (directive == ".align") {
      const u64 alignment = cursor.number();
      if (!is_pointer) variable.alignment = alignment;
    } else if (type_bits(directive)) {
      variable.element_bytes = type_bits(directive) / 8;
    } else {
      is_pointer = true;
    }
  }
  if (!variable.element_bytes) cursor.reject();
  if (!variable.alignment) variable.alignment = variable.element_bytes;
  variable.name = cursor.take();
  variable.bytes = variable.element_bytes;
  for (; cursor.accept("["); cursor.expect("]")) {
    variable.bytes *= cursor.peek() == "]" ? 0 : cursor.number();
  }
  if (cursor.accept("=")) {
    while (cursor.peek() != ";") {
      if (cursor.accept("{") || cursor.accept("}") || cursor.accept(",")) continue;
      if (is_number(cursor.peek()) || cursor.peek() == "-") {
        variable.initial.push_back(cursor.number());
      } else {
        variable.holds_addresses = true;
        cursor.take();
      }
    }
    if (variable.holds_addresses) variable.initial.clear();
    variable.bytes = std::max(variable.bytes, variable.initial.size() * variable.element_bytes);
  }
  return variable;
}

Module::Module(std::string ptx) : source(std::move(ptx)), tokens(tokenize(source)) {
  for (Cursor cursor(tokens.data()); !cursor.peek().empty();) {
    const std::string_view word = cursor.peek();
    if (word == ".entry" || word == ".func") {
      parse_function(cursor, *this);
    } else if (is_state_space(word)) {
      const Variable variable = parse_variable(cursor);
      variables[variable.name] = variable;
    } else if (cursor.accept(".file")) {
      const u64 index = cursor.number();
      const std::string_view quoted = cursor.take();
      files[index] = quoted.substr(1, quoted.size() - 2);
    } else if (word == "{") {
      cursor.skip_block();  // Debugging data.
    } else {
      cursor.take();  // Version, target and linkage, which ptxas has checked.
    }
  }
}

}  // namespace emu
