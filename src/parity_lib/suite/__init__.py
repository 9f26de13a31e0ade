"""Many reports at once: reports.yml, here or on a cluster; their index and summary; and a check for pytest."""
