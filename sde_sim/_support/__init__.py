"""What any program needs: checks, memory limits, progress, devices and files."""
