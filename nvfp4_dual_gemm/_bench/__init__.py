"""What the commands measure with: shapes, timing, peers, and the suites of `bench`."""
