"""Lower and upper bounds to compare methods with."""
