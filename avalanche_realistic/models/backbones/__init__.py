"""One class for each family of pretrained networks."""
