"""What scores hold, and how much of a difference between them is noise."""
