// The config for each listed shape on Blackwell. `nvfp4-dual-gemm tune` rewrites this file.
// Untimed.
#pragma once

#include "host/config.h"

namespace nvfp4 {

const std::vector<TableRow> kTable = {
    {256, 4096, 7168, "256x64"},
    {512, 4096, 7168, "256x128"},
    {256, 3072, 4096, "256x64"},
    {512, 3072, 7168, "192x128"},
};

}  // namespace nvfp4
