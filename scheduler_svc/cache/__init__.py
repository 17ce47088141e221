"""The parts of the BlockManager: the pool of blocks, and a class for each kind of cache group."""
