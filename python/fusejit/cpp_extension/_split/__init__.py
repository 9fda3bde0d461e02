"""Splits preprocessed CUDA in two: host code for the C++ compiler, and device code for NVRTC."""
