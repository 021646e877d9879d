"""Slot programs: any computation on float32 tensors whose shapes are known beforehand.

A *slot* is the place of one element. A `SlotTensor` holds the slot of each of its elements, so
whatever only moves elements is done once, on the slots' numbers, and costs nothing at run time.

    building/   records a computation, in numpy alone
    optimising/ rewrites it
    planning/   lays it out as instructions
    kernels/    runs instructions; no kernel depends on the model
    runner.py   what callers use
"""
