"""Runs llama.cpp's converter several times in one process, which imports torch only once.

Its arguments are llama.cpp's source folder, and a JSON list of the converter's command lines. It
needs a process of its own, because the converter brings its own version of the `gguf` package.
"""

import json
import sys


def main(source, command_lines):
    sys.path[0] = source
    import convert_hf_to_gguf
    from conversion.base import TextModel
    from conversion.gemma import Gemma2Model, Gemma4Model

    recognize = TextModel.get_vocab_base_pre

    def name_the_pre_tokenizer(model, tokenizer):
        """The converter knows only published tokenizers. That of the tiny models is GPT-2's."""
        return "gpt-2" if len(tokenizer) < 1000 else recognize(model, tokenizer)

    TextModel.get_vocab_base_pre = name_the_pre_tokenizer
    # These two insist on a tokenizer like SentencePiece's, which the tiny models lack.
    Gemma2Model.set_vocab = Gemma4Model.set_vocab = TextModel._set_vocab_gpt2
    for arguments in json.loads(command_lines):
        sys.argv[1:] = arguments
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    main(*sys.argv[1:])
