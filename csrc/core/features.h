// What the GPU being built for can do. No other file looks at NVFP4_ARCH.
#pragma once

#if NVFP4_ARCH != 80 && NVFP4_ARCH != 90 && NVFP4_ARCH != 100 && NVFP4_ARCH != 120
#error "Define NVFP4_ARCH as 90 (for sm_90a), 100 (sm_100a, sm_103a), 120 (sm_120a, sm_121a) or 80"
#endif

#define NVFP4_HAS_WGMMA (NVFP4_ARCH == 90)
#define NVFP4_HAS_TCGEN05 (NVFP4_ARCH == 100)
#define NVFP4_HAS_FP4_MMA_SYNC (NVFP4_ARCH == 120)
#define NVFP4_HAS_FP4 (NVFP4_ARCH >= 100)
#define NVFP4_HAS_DEPENDENT_LAUNCH (NVFP4_ARCH >= 90)
