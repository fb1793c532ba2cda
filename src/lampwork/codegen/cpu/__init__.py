"""Explicitly vectorised LLVM IR for CPUs."""
