"""What the process that forks the ranks imports once, so that no launch has to."""

import gc

import einops  # noqa: F401
import PIL.Image  # noqa: F401
import torch._dynamo
import torch.distributed.optim  # noqa: F401

import tests.launch  # noqa: F401

gc.freeze()  # or each rank's garbage collector would walk, and so copy, all of these objects
