"""Methods that learn prompts for a frozen vision transformer."""
