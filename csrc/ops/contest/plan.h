// What the contest's launcher asks of its kernels, whose half of a build never sees torch.
#pragma once

#include "core/format.h"
#include "core/problem.h"
#include "host/config.h"

namespace nvfp4 {

// Plans `problem` for the current device. An empty `config` asks for the best one for the shape.
Plan plan(const Problem& problem, std::string_view config = {});

extern const Configs<Problem> kConfigs;

}  // namespace nvfp4
