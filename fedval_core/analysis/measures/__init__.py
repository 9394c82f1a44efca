"""One file for each analysis. Its `analyse(federation)` yields queries and returns findings."""
