"""What follows a step. The loop calls these in one fixed order."""
