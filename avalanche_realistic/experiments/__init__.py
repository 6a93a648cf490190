"""Recipes, runs and their results. Nothing here asks which method it runs."""
