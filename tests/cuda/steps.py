"""Train steps on the null GPU, set up as a job would set them up."""

import gc
from dataclasses import replace

import torch

from rljob_api import Loss
from rljob_trainer.learner.world import World
from rljob_trainer.selftest.train_step import Workload, accumulate
from tools.null_gpu.cards import CARDS

GIB = 2**30
ONE_GPU = World(device=torch.device("cuda", 0))


def h100_with(gib):
    """Returns an H100 with another amount of memory. Its kernels are the H100's, so all tests share one compilation."""
    return replace(CARDS["h100"], memory_mib=gib * 1024)


def readme_workload(folder):
    """Returns a workload of 64 groups of 8 completions, with about 300 tokens in each completion."""
    return Workload(folder, groups=64, prompt=200, completion=256)


def allocated_without_garbage():
    """Loading a model leaves some tensors in reference cycles, which the garbage collector may free at any time."""
    gc.collect()
    return torch.cuda.memory_allocated()


def train(learner, samples, **loss):
    learner.meter.start()
    return learner.performance(learner.apply(accumulate(learner, samples, Loss(**loss)), 1, 2))
