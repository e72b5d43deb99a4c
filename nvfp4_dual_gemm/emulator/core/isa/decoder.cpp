#include "isa/decoder.h"

namespace emu {
namespace {

Handler decode_instruction(Program& program, Instruction& instruction) {
  Decoder decoder(program, instruction);
  for (auto family :
       {decode_control, decode_moves, decode_conversion, decode_collective, decode_warp_mma,
        decode_load_store, decode_barrier, decode_mbarrier, decode_async_copy, decode_tcgen05,
        decode_launch_control, decode_arithmetic}) {
    if (Handler handler = family(decoder)) return decoder.finish(), handler;
  }
  decoder.refuse("the instruction is unknown");
}

bool is_uniform_poll(const Instruction& poll, const Instruction& branch) {
  return branch.opcode == "bra.uni" && poll.opcode.rfind("mbarrier.t", 0) == 0 &&
         poll.operands[0].reg == branch.guard.reg;
}

}  // namespace

Decoder::Decoder(Program& program, Instruction& instruction)
    : program(program),
      operands(instruction.operands.data()),
      count(instruction.operands.size()),
      instruction_(instruction) {
  std::string_view rest = instruction.opcode;
  mnemonic_ = rest.substr(0, rest.find('.'));
  for (size_t dot; (dot = rest.find('.')) != rest.npos;) {
    rest.remove_prefix(dot + 1);
    qualifiers_.push_back(rest.substr(0, rest.find('.')));
  }
}

bool Decoder::take(std::string_view qualifier) {
  const auto found = std::find(qualifiers_.begin(), qualifiers_.end(), qualifier);
  return found != qualifiers_.end() && (qualifiers_.erase(found), true);
}

int Decoder::choose(std::initializer_list<std::string_view> choices, int otherwise) {
  for (const std::string_view& choice : choices) {
    if (take(choice)) return &choice - choices.begin();
  }
  return otherwise;
}

std::string_view Decoder::take_prefixed(std::string_view prefix) {
  for (std::string_view qualifier : qualifiers_) {
    if (qualifier.rfind(prefix, 0) == 0) return take(qualifier), qualifier.substr(prefix.size());
  }
  return {};
}

std::optional<Type> Decoder::optional_type() {
  for (std::string_view qualifier : qualifiers_) {
    if (const std::optional<Type> type = parse_type(qualifier)) return take(qualifier), type;
  }
  return std::nullopt;
}

Type Decoder::type() {
  if (const std::optional<Type> type = optional_type()) return *type;
  refuse("the instruction or its type is unknown");
}

Space Decoder::space() {
  if (choose({"global", "const"}) >= 0) return Space::kGlobal;
  if (choose({"shared", "shared::cta"}) >= 0) return Space::kShared;
  if (take("shared::cluster")) return Space::kCluster;
  if (take("local")) return Space::kLocal;
  choose({"param", "param::entry", "param::func"});  // Parameters have generic addresses.
  return Space::kGeneric;
}

Ordering Decoder::ordering() {
  enum { kAbsent = -1, kWeak, kVolatile, kRelaxed, kAcquire, kRelease, kAcqRel, kSc };
  const int semantics =
      choose({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"});
  return {semantics > kWeak, semantics == kAcquire || semantics >= kAcqRel, semantics >= kRelease,
          semantics != kAbsent, choose({"cta", "cluster", "gpu", "sys"}, 0) == 0};
}

std::optional<Rounding> Decoder::rounding() {
  const int mode = choose({"rn", "rz", "rm", "rp", "rna"});
  return mode < 0 ? std::nullopt : std::optional(Rounding(mode));
}

int Decoder::vector_length() { return 1 << (choose({"v2", "v4", "v8"}) + 1); }

int Decoder::cta_group() {
  const int group = choose({"cta_group::1", "cta_group::2"}, 0) + 1;
  if (is("tcgen05")) {
    if (program.cta_group && program.cta_group != group) refuse("the kernel mixes cta_groups");
    program.cta_group = group;
  }
  return group;
}

void Decoder::literals_as(const Type& type) {
  const Format& format = type.format ? *type.format : type.bits == 64 ? kF64 : kF32;
  const auto encode = [&](Operand& operand) {
    if (operand.form != Operand::kDecimal) return;
    operand.constant = encode_float(format, bit_cast<double>(operand.constant), {});
    operand.form = Operand::kScalar;
  };
  for (Operand& operand : instruction_.operands) {
    encode(operand);
    for (Operand& member : operand.parts) encode(member);
  }
}

void Decoder::split_wide(size_t index) {
  Operand& operand = instruction_.operands[index];
  if (operand.parts.empty()) operand.parts = {operand, operand.upper_half()};
  if (operand.parts.size() != 2) refuse();
}

void Decoder::refuse(std::string_view why) const { fault("unsupported", why); }

void Decoder::finish() const {
  if (!qualifiers_.empty()) refuse(text("the qualifier .", qualifiers_[0], " is unknown"));
}

Handler do_nothing() {
  return [](Warp&, Lanes) {};
}

Handler whole_warp(Handler action) {
  return [action = std::move(action)](Warp& warp, Lanes lanes) {
    if (!(lanes = warp.gather(lanes, kAllLanes))) return;
    if (lanes != kAllLanes) {
      warp.cta->cluster->depart("partial-warp", "only lanes ", Hex{lanes},
                                " run an instruction that needs the whole warp");
    }
    action(warp, lanes);
  };
}

u64 uniform_value(Warp& warp, Lanes lanes, const Operand& operand) {
  const u64 value = warp.first(lanes).get(operand);
  warp.for_each(lanes, [&](Thread& thread) {
    if (thread.get(operand) == value) return;
    fault("divergence", "all lanes must give the same operand, but give ", Hex{value}, " and ",
          Hex{thread.get(operand)});
  });
  return value;
}

const Operand& part(const Operand& operand, size_t index) {
  static const Operand sink{Operand::kScalar, false, kSinkRegister};
  if (operand.parts.empty()) return index == 0 ? operand : sink;
  return operand.parts[index];
}

void decode(Program& program) {
  const Instruction* previous = &program.code.front();
  for (Instruction& instruction : program.code) {
    instruction.polls_uniformly = is_uniform_poll(*previous, instruction);
    previous = &instruction;
    try {
      instruction.run = decode_instruction(program, instruction);
    } catch (const Fault& refusal) {
      program.unsupported.push_back(text(instruction.opcode, ": ", refusal.message));
      instruction.run = [refusal](Warp&, Lanes) { throw refusal; };
    }
  }
}

}  // namespace emu
