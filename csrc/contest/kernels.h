// What the contest's launcher asks of contest/kernels.cu.
#pragma once

#include "core/config.h"

namespace nvfp4 {

// Plans `problem` for the current device. An empty `config` asks for the best one for the shape.
Plan plan(const Problem& problem, std::string_view config = {});

std::vector<std::string> config_names();

}  // namespace nvfp4
