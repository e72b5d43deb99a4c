// The config for each listed shape on Hopper. `nvfp4-dual-gemm tune` rewrites this file.
#pragma once

#include "host/config.h"

namespace nvfp4 {

const std::vector<TableRow> kTable = {
    {256, 4096, 7168, "128x128/2"},  // Timed on NVIDIA H200.
    {512, 4096, 7168, "128x128"},    // Timed on NVIDIA H200.
    {256, 3072, 4096, "128x96/2"},   // Timed on NVIDIA H200.
    {512, 3072, 7168, "128x96"},     // Timed on NVIDIA H200.
};

}  // namespace nvfp4
