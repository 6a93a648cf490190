"""Methods that refit their head on Gaussians of each class's features."""
