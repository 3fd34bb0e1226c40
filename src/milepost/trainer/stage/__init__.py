"""What is being trained: a stage's model, optimizers and data, and the ways into a stage."""
