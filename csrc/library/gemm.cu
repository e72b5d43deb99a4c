// One product and a bias.
#include "library/dense.cuh"

const nvfp4::Configs<nvfp4::Operation>& nvfp4::nvfp4_configs() {
  static const auto configs = dense_configs<Library<Plain<Format::kPacked>>>();
  return configs;
}
