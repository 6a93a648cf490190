"""Methods that hold a network near what it was, without stored images."""
