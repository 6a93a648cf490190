"""Replay and classifier alignment, to list beside a method."""
