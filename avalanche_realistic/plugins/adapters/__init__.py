"""Methods that learn low-rank updates of a frozen vision transformer."""
