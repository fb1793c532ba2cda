"""The compiled callable, its versions, and the bridge from `torch.compile`."""
