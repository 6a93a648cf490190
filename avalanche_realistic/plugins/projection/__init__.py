"""Methods that keep updates orthogonal to the inputs of old tasks."""
