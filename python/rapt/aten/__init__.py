"""The `aten` provider: the jobs of provider.h, composed from PyTorch operators on any torch device."""
