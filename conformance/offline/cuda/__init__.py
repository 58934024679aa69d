"""NVIDIA's and AMD's compilers, and an emulator for NVIDIA's PTX."""
