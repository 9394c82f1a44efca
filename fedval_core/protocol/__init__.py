"""What passes between the coordinator and the sites."""
