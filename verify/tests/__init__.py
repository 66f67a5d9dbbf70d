"""The long tests of the whole core, which only `make verify` runs."""
