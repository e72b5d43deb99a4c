"""The PyTorch library. Its public names are those of the package.

registry.py defines the torch operators, which run cpu.py or the kernels that native.py loads.
operators.py has the functions that users call. The layers are module.py, linear.py and experts.py:
each keeps its weights in packed.py's PackedWeight, and reads them through checkpoint/.
"""

import torch  # noqa: F401  First, since this imports registry.py, which needs the others whole.
