"""Files and folders, on a disk or on object storage."""
