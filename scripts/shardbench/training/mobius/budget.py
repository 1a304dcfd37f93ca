"""What Mobius plans with. It imports no torch, so that a forecast can use it too."""

USABLE_SHARE = 0.97
"""The rest of a GPU's memory is for the allocator's gaps."""
WORKSPACE_BYTES = 160 << 20
"""cuBLAS's on two threads, an update's, and the allocator's rounding."""
MOST_STAGING_BYTES = 240 << 20
"""For the optimizer's state that the device updates on its way through."""
HALF_UPDATE = 0.7
"""A pass for the weights or the moments alone moves 18 of an update's 26 bytes."""
WAIT_FOR_HOST_UPDATE = "shardbench: waiting for the host's update"
"""The name of that span in a profiler's trace."""
