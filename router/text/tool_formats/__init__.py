"""The formats in which models write tool calls and reasoning, each with its parser and grammar.

A model family has one file. The files share a few pieces: reader.py reads an answer as it comes,
rules.py writes a grammar, and json_calls.py and tag_calls.py are the two common shapes of a call.
To add a format, write its file, and list it in registry.py and in the `tool_format` setting.
"""
