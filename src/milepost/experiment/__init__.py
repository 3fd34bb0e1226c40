"""What a user declares: tasks, stages, options and trials."""
