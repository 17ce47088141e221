"""The worker as a process, with its connection to the scheduler."""
