"""What every package builds on. Nothing is imported here, so that the command line starts without torch."""
