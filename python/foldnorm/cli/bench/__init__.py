"""`foldnorm bench`: the operators beside the memory floor and their peers."""
