"""The kernels in plain torch. They define the results that the other back ends must match."""
