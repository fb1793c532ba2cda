"""The intermediate representations: index arithmetic, the tensor graph and loop nests."""
