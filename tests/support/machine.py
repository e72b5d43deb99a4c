"""What the tests may ask of this machine."""

import torch

import submission


def _why_no_gpu():
    if not torch.cuda.is_available():
        return "needs a Hopper or Blackwell GPU, and none is visible"
    try:
        submission._targets()
    except RuntimeError as error:
        return str(error)
    return None


WHY_NO_GPU = _why_no_gpu()
