"""From gradients to new weights, for every engine.

1. clipping.py: the norm of all ranks' gradients, and the one factor that unscales and clips them.
2. adam.py: Adam's coefficients for a step, and its update as one kernel.
3. master.py: the step of any torch optimizer on fp32 masters, with 1 and, where it applies, 2.

The mesh and tuned FSDP2 step through 3. Tuned ZeRO-3 puts the norm of 1 and the kernel of 2 into
DeepSpeed's own step (tuning/zero/). Mobius gives the factor of 1 and the coefficients of
2 to its kernels on the host (mobius/updates.py).

muon.py is torch's Muon on pieces of matrices, which owners.py brings together and zero_muon.py
finds under DeepSpeed. combined.py makes one optimizer of it and AdamW.
"""
