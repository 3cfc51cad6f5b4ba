"""MLflow. Nothing here calls any address but the tracking server's."""
