"""Tensor maths, with no knowledge of Avalanche or of any model."""
