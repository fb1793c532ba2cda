"""The saved file, which docs/file-format.md describes.

`loading` is where reading starts, and `writing` where writing does. Reading needs NumPy alone: `tensors` and
`devices` import torch, and `rebuilding` LLVM, so each is imported only by a file or a call that needs it.
"""
