"""Methods that store images and train on them again."""
