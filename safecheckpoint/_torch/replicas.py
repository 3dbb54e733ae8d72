"""How ``nn.DataParallel`` copies a module."""

# The method that it calls on each module, for each device, in each step.
REPLICATE = "_replicate_for_data_parallel"
