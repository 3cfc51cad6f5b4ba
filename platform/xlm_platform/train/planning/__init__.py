"""What is decided before the first step: the data, the model, the mixture and the schedules."""
