"""The benchmark of noisy neighbours. `python -m benchmarks.neighbours --help` describes it.

cases.py   the noisy key's inputs
noise.py   the ways in which the noisy key sends them, in a process of its own
polite.py  the polite key's requests, and its statistic
calls.py   a small HTTP client, which can also send half a request or leave a reply unread
server.py  the tiny model, the keys, and the services' memory
"""
