"""Turns requests into token ids, and token ids into text. It opens no sockets, so `LLM` uses it.

On the way in, pipeline.py builds a RequestState from prompt_encoder.py, which renders a chat with
chat/ and tokenizes, and from shared_options.py. On the way out, choice_state.py passes each token
through detokenizer.py, stop_strings.py and answer_parser.py, which reads the formats in
tool_formats/.
"""
