// Branches, calls, exit, and instructions that only steer the hardware.
#include "isa/decoder.h"

namespace emu {
namespace {

Handler branch(Decoder& d) {
  const Operand* op = d.operands;
  if (d.is("brx") && d.take("idx")) {
    d.take("uni");
    return each_thread([op](Thread& t) {
      if (t.get(op[0]) >= op[1].parts.size()) fault("out-of-bounds", "branch index ", t.get(op[0]));
      t.pc = op[1].parts[t.get(op[0])].constant;
    });
  }
  d.take("uni");
  return [target = op[0].constant](Warp& warp, Lanes lanes) {
    warp.for_each(lanes, [&](Thread& t) { t.pc = target; });
  };
}

void copy_local(Thread& t, u64 to, u64 from, u64 bytes) {
  std::memmove(&t.local[u32(to)], &t.local[u32(from)], bytes);
}

Handler call(Decoder& d) {
  d.take("uni");
  const Operand* name = d.operands + (d.operands[0].form == Operand::kList);
  const Operand* result = name == d.operands ? nullptr : &d.operands[0].parts[0];
  const Operand* arguments = name + 1 < d.operands + d.count ? name[1].parts.data() : nullptr;
  if (name->name == "vprintf") return do_nothing();
  if (name->name == "__assertfail") {
    return [](Warp&, Lanes) { fault("trap", "an assertion has failed"); };
  }
  if (!d.program.callees.count(name->name)) d.refuse("the function's body is not in this file");
  const Callee* callee = &d.program.callees.at(name->name);
  // The callee returns to this same instruction, which then collects the result.
  return each_thread([=](Thread& t) {
    const u32 here = t.pc - 1, caller = t.get(callee->return_address);
    if (caller == here + 1) {
      t.set(callee->return_address, 0);
      if (!result) return;
      return copy_local(t, result->constant, callee->results[0].address, callee->results[0].bytes);
    }
    if (caller) fault("unsupported", "recursion is not implemented");
    for (size_t i = 0; i < callee->parameters.size(); ++i) {
      const Slot slot = callee->parameters[i];
      copy_local(t, slot.address, arguments[i].constant, slot.bytes);
    }
    t.set(callee->return_address, here + 1);
    t.pc = callee->entry;
  });
}

}  // namespace

Handler decode_control(Decoder& d) {
  const Operand* op = d.operands;
  if (d.is("bra") || d.is("brx")) return branch(d);
  if (d.is("call")) return call(d);
  if (d.is("ret") || d.is("exit")) {
    d.take("uni");
    if (d.count) return each_thread([op](Thread& t) { t.pc = t.get(op[0]) - 1; });
    return each_thread([](Thread& t) { t.exit(); });
  }
  if (d.is("trap") || d.is("brkpt")) return [](Warp&, Lanes) { fault("trap", "the kernel traps"); };
  if (d.is("nanosleep")) return d.type(), do_nothing();
  if (d.is("setmaxnreg") && d.choose({"inc", "dec"}) >= 0) {
    return d.take("sync"), d.take("aligned"), d.type(), do_nothing();
  }
  if (d.is("griddepcontrol")) {
    if (d.take("launch_dependents")) {
      return each_thread(
          [](Thread& t) { t.cluster().outcome.handover.released_early |= !t.has_waited(); });
    }
    d.take("wait");
    return each_thread([](Thread& t) {
      t.view.witness(t.cluster().agent(t.cluster().earlier_grid_agent), 1);
      t.cluster().outcome.handover.waited = true;
    });
  }
  return {};
}

}  // namespace emu
