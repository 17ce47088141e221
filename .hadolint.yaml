ignored:
  - DL3008 # Debian drops a pinned version as soon as it has a newer one
