"""What a rank promises the scheduler, and the check that each plan stays within it."""
