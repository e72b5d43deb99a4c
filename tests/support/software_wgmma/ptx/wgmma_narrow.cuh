// Stands in for ptx/wgmma_narrow.cuh. The software wgmma has every width.
#pragma once

#include "ptx/wgmma.cuh"
