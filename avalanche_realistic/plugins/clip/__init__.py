"""Methods that classify with CLIP, by the names of the classes."""
