"""What OpenAI's Responses and Anthropic's Messages share.

In both, a turn is a list of typed blocks: reasoning, text and tool calls. Responses calls them
items, and Messages calls them content blocks.
"""
