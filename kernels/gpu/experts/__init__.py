"""A fused mixture of experts.

A pair is a token together with one of its experts. Its number is its place in the flattened
`Routing`: token * experts per token + choice. Every tensor between the kernels has a row for each
pair, and every grid has room for any routing. So the host never reads which experts were chosen.
"""
