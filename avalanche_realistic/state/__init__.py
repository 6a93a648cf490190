"""What a learner keeps: declarations, tensor files, buffers and the feature cache."""
