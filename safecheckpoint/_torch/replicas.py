"""How ``nn.DataParallel`` copies a module."""

# The method that DataParallel calls on each module, for each device, in each step.
REPLICATE = "_replicate_for_data_parallel"
