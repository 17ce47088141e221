"""The parts of `benchmarks.chaos`.

`run` starts a `server` for one of the `setups`, loads it with `streams`, and orders faults in a
`ledger`. The `tripwires` inside the services carry them out.
"""
