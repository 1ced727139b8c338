"""A rank that saves the gradients of each update of an epoch: updates_job.py CORPUS OUT SIZE."""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from support.training import causal_model, gradients_of_updates
from tokenfeed.stream import Pack, TokenStream

corpus, out, size = sys.argv[1:]
dist.init_process_group("gloo")
loader = TokenStream(corpus, Pack(16, batch_size=3)).loader()
gradients = gradients_of_updates(DistributedDataParallel(causal_model()), loader.updates(int(size)))
if dist.get_rank() == 0:
    torch.save(gradients, out)
dist.destroy_process_group()
