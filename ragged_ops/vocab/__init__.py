"""What the ops over the vocabulary share: the mergeable state, tiling, autograd and sharding."""
