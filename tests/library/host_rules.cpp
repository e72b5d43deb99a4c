// The launcher's rules without torch, for test_refusals.py. They look only at addresses and sizes.
#include "library/expert_arguments.h"

using namespace nvfp4;
using namespace nvfp4::checks;

// `t` has the operator's tensors in its schema's order. One with no dtype is None.
extern "C" const char* refusal(const char* name, const TensorView* t, const char* out_dtype,
                               const char* activation, double limit, int64_t first_expert) try {
  const auto given = [&](int i) { return t[i].dtype ? OptionalView(t[i]) : std::nullopt; };
  if (const std::string_view op = name; op == "gated_gemm_out") {
    checked_product({t[0],
                     given(3),
                     {t[1], t[4], given(6)},
                     {{t[2], t[5], given(7)}},
                     given(8),
                     {},
                     t[9],
                     out_dtype,
                     activation,
                     limit});
  } else if (op == "gemm_out") {
    checked_product(
        {t[0], given(2), {t[1], t[3], given(4)}, {}, given(5), given(6), t[7], out_dtype});
  } else if (op == "experts") {
    checked_experts({t[0],
                     t[1],
                     t[2],
                     {t[3], t[4], t[5]},
                     {t[6], t[7], t[8]},
                     {t[9], t[10], t[11]},
                     first_expert,
                     activation,
                     limit});
  } else {
    checked_tokens(t[0]);
    checked_factor("global_scale", given(1), 1, "x", t[0]);
  }
  return nullptr;
} catch (const std::exception& error) {
  static std::string message;
  return (message = error.what()).c_str();
}
