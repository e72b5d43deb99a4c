// Runs library/UNIT.cu in the emulator. units.py gives the arguments.
#include "emulated_launch.h"
#include "emulator_entry.h"

#define QUOTED(text) #text
// clang-format off
#define UNIT_FILE(unit) QUOTED(library/unit.cu)
// clang-format on
#include UNIT_FILE(UNIT)

void emulator_entry(const emu::Arguments& in) {
  using namespace nvfp4;
  const auto operand = [&](const char* name, const char* scales) {
    const emu::Tensor& t = in.tensor(name);
    const int64_t row_bytes = t.strides[0] * (in.has(scales) ? 1 : 2);
    return Operand{t.data, row_bytes, row_bytes * t.sizes[0], in.pointer(scales), 512};
  };
  const auto factor = [&](const char* name, const char* value) {
    return Factor{in.pointer<float>(name), float(in.real(value))};
  };
  const emu::Tensor& c = in.tensor("c");
  Operation p{{int(c.sizes[0]), int(c.sizes[1]), 2 * int(in.tensor("b1").sizes[1]), 1,
               operand("a", "sfa"), operand("b1", "sfb1"), operand("b2", "sfb2"), c.data}};
  if (c.dtype == std::string_view("bfloat16")) p.output_type = OutputType::kBfloat16;
  p.alpha1 = factor("alpha1", "value1");
  p.alpha2 = factor("alpha2", "value2");
  p.row_factors = in.pointer<float>("row_factors");
  p.gate = in.integer("gelu") ? Gate::kGeluTanh : Gate::kSilu;
  p.limit = in.real("limit");
  p.bias = in.pointer("bias");

  Plan plan;
  nvfp4_plan(p, in.has("config") ? in.text("config") : "", plan);
  emu::launch(plan);
}

extern "C" __attribute__((visibility("default"))) const char* dual_gemm_configs() {
  static std::string lines;
  lines.clear();
  for (const auto& config : nvfp4::nvfp4_configs()) lines += std::string(config.name) + "\n";
  return lines.c_str();
}
