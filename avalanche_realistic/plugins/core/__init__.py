"""What all methods share: attaching to a strategy, following its stream, sizing and saving."""
