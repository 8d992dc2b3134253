"""What the driver can report of the paths."""
