"""What every layer asks of torch's tensors, modules and optimizers."""
