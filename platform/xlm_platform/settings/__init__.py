"""The job file: its schema, and reading it. Nothing here loads NumPy or pyarrow, so a mistake is told at once."""
