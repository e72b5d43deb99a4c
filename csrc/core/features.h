// What the GPU being built for can do. No other file looks at NVFP4_ARCH.
#pragma once

#if NVFP4_ARCH != 80 && NVFP4_ARCH != 90 && NVFP4_ARCH != 100
#error "Define NVFP4_ARCH as 90 (for sm_90a), 100 (for sm_100a and sm_103a) or 80"
#endif

#define NVFP4_HAS_WGMMA (NVFP4_ARCH == 90)
#define NVFP4_HAS_TCGEN05 (NVFP4_ARCH == 100)
#define NVFP4_HAS_FP4 (NVFP4_ARCH >= 100)
#define NVFP4_HAS_DEPENDENT_LAUNCH (NVFP4_ARCH >= 90)
