"""Turns a chat into a prompt. Start at template.py, which uses the other files.

roles.py, adapter.py and reasoning_switch.py find out what a template can show, and rewrites.py
restates what it cannot. control_tokens.py keeps a caller's text from forging a turn, and
jinja_sandbox.py runs the template.
"""
