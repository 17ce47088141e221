"""The gated delta net. `Kernels.delta_net` gives its equations, and launch.py its launches.

A sequence with few tokens in the step (a decode, or drafts) takes them one at a time, in
recurrent.py. Any other takes the delta rule's chunked form, in chunked.py. The kernels tell the two
apart on the device, so a step's launches depend only on its shape.

A sequence may overwrite its own source, and programs run in no order. So each element of a state
belongs to one program of one launch. That program reads it from the source once, passes a barrier,
and only then writes it to the targets. No other program touches it.
"""
