"""What each rank does: the loop, validation and saving. It needs neither Ray nor MLflow."""
