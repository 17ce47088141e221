"""The scheduler as a process, with its links to the routers and to the workers."""
