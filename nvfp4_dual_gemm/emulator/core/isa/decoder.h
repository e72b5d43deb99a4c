// Turns an instruction into the function that runs it.
//
// Each family of instructions takes the qualifiers that it understands. An instruction with any
// left over is unsupported, so nothing is ever ignored by accident.
#pragma once

#include "isa/numbers.h"
#include "machine/hazards.h"

namespace emu {

struct Ordering {
  bool strong = false, acquires = false, releases = false;
  bool has_semantics = false;
  bool cta_scope = true;
};

class Decoder {
 public:
  Decoder(Program& program, Instruction& instruction);

  bool is(std::string_view mnemonic) const { return mnemonic == mnemonic_; }
  bool take(std::string_view qualifier);
  // The index of the one present, or `otherwise`.
  int choose(std::initializer_list<std::string_view> choices, int otherwise = -1);
  std::string_view take_prefixed(std::string_view prefix);  // What follows the prefix, if present.
  std::optional<Type> optional_type();
  Type type();
  Space space();
  Ordering ordering();
  std::optional<Rounding> rounding();
  int vector_length();
  int cta_group();
  // Rewrites a 128-bit register among the operands as a vector of its two halves.
  void split_wide(size_t operand);
  void literals_as(const Type& type);  // Gives decimal literals this type's encoding.
  [[noreturn]] void refuse(std::string_view why = "this form is not implemented") const;
  void finish() const;

  Program& program;
  const Operand* const operands;
  const size_t count;

 private:
  Instruction& instruction_;
  std::string_view mnemonic_;
  std::vector<std::string_view> qualifiers_;
};

// A handler that runs `action` in each active lane.
template <class Action>
Handler each_thread(Action action) {
  return [action](Warp& warp, Lanes lanes) {
    Site& site = warp.cta->cluster->site;
    warp.for_each(lanes, [&](Thread& thread) { action(*(site.thread = &thread)); });
  };
}
Handler do_nothing();
// For .sync.aligned instructions: waits for the warp, then runs `action` once.
Handler whole_warp(Handler action);
u64 uniform_value(Warp& warp, Lanes lanes, const Operand& operand);

// Of a vector, a pair a|b, or a lone operand. What is absent is a sink.
const Operand& part(const Operand& operand, size_t index);

// Each gives an empty handler for an instruction outside its family.
Handler decode_control(Decoder&);
Handler decode_moves(Decoder&);
Handler decode_arithmetic(Decoder&);
Handler decode_conversion(Decoder&);
Handler decode_collective(Decoder&);
Handler decode_warp_mma(Decoder&);
Handler decode_load_store(Decoder&);
Handler decode_barrier(Decoder&);
Handler decode_mbarrier(Decoder&);
Handler decode_async_copy(Decoder&);
Handler decode_tcgen05(Decoder&);
Handler decode_launch_control(Decoder&);

// Parts of those families.
Handler decode_integer(Decoder&, Type);
Handler decode_floating(Decoder&, Type);
Handler decode_tensor_copy(Decoder&);
Handler decode_scaled_warp_mma(Decoder&);
Handler decode_mma(Decoder&);
Handler decode_commit(Decoder&);

// Gives every instruction its handler. One that is unsupported faults if it is ever reached.
void decode(Program& program);

}  // namespace emu
