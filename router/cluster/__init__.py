"""The links to the schedulers: which replica gets a sequence, and where it goes after a crash."""
