"""The three contracts, and their Python stubs. `make protos` writes the stubs."""

from google.protobuf.descriptor_pool import DescriptorPool

# The stubs keep out of protobuf's default pool, which takes only one definition of each name. A
# program can then also load stubs of its own, from any version of the protos and under any path.
POOL = DescriptorPool()
