"""The cases of `python -m benchmarks.compare`. Every module here is one.

A case has two functions. `add_arguments(parser)` adds its flags to `--model` and `--rounds`.
`run(arguments)` starts its sides and hands them to `support.comparison.compare`.
If it sets `TAKES_SERVER_FLAGS = True`, unknown flags arrive in `arguments.server_flags`.
"""
