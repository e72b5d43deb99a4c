// Runs library/experts.cu in the emulator. test_experts_emulated.py gives the arguments.
#include "emulated_launch.h"
#include "emulator_entry.h"
#include "library/experts.cu"

void emulator_entry(const emu::Arguments& in) {
  using namespace nvfp4;
  const auto projection = [&](const std::string& name) {
    const emu::Tensor &codes = in.tensor(name.c_str()),
                      &scales = in.tensor((name + "_scales").c_str());
    return Projection{
        {codes.data, codes.strides[1], codes.strides[0], scales.data, scales.strides[0]},
        in.pointer<float>((name + "_factors").c_str())};
  };
  const emu::Tensor &x = in.tensor("x"), &ids = in.tensor("ids"), &weights = in.tensor("weights");
  const std::string_view weight_type = weights.dtype;

  ExpertLayer layer;
  layer.tokens = ids.sizes[0], layer.top = ids.sizes[1], layer.k = x.sizes[1];
  layer.experts = in.tensor("gate").sizes[0], layer.n = in.tensor("gate").sizes[1];
  layer.first_expert = in.integer("first_expert");
  layer.x = x.data, layer.x_row_stride_bytes = 2 * x.strides[0];
  layer.expert_ids = ids.data, layer.ids_are_int64 = ids.dtype == std::string_view("int64");
  layer.weights = weights.data;
  layer.weight_type = weight_type == "float32"   ? WeightType::kFloat32
                      : weight_type == "float16" ? WeightType::kFloat16
                                                 : WeightType::kBfloat16;
  layer.gate = projection("gate"), layer.up = projection("up"), layer.down = projection("down");
  layer.limit = in.real("limit");
  layer.out = in.pointer("out");

  void* workspace;
  NVFP4_CHECK_CUDA(cudaMalloc(&workspace, nvfp4_experts_workspace(layer)));
  ExpertPlans plans;
  nvfp4_plan_experts(layer, workspace, in.text("config"), plans);
  for (const Plan& plan : plans) emu::launch(plan);
  NVFP4_CHECK_CUDA(cudaFree(workspace));
}
