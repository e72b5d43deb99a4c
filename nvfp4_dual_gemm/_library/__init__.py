"""The PyTorch library. Its public names are those of the package.

registry.py defines the torch operators, which run cpu.py, or kernels.py on a GPU (gpu.py).
operators.py has the functions that users call. The layers are linear.py, swiglu.py and experts.py:
each keeps its weights in packed.py's PackedWeight and its options in layer.py's Layer, and reads
tensors through checkpoint/.
"""

import sys

from . import swiglu

sys.modules[f"{__name__}.module"] = swiglu  # Pickles from version 0.1 know it by that name.
