"""A federation on real machines: its kits, its processes, and the runs that are submitted to it.

The supervising processes live for months and need no PyTorch, which `fedlab.core` imports. So
their modules take their errors from `fedlab.base.errors`.
"""
