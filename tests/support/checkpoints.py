"""Small random checkpoints, written by transformers itself, and transformers as the oracle."""

import json
import shutil

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# One token for each byte, then these. 259 is divisible by no likely number of ranks.
START, END, BOS = 256, 257, 258
VOCAB_SIZE = 259
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 12,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": END,
    "pad_token_id": None,
}


def save_tokenizer(folder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>", "<|bos|>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|bos|>",
        eos_token="<|end|>",
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)


def save_checkpoint(folder, family="llama", dtype=torch.float32, shard_size="1GB", **overrides):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # transformers starts biases at 0 and norms at 1, which would hide mistakes with either.
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if "norm" in name else 0, 0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return str(folder)


def save_benchmark_checkpoint(folder):
    """With the token ids that the benchmarks' prompts use."""
    model = save_checkpoint(folder, vocab_size=10_000)
    tokenizer = tokenizers.Tokenizer.from_file(f"{model}/tokenizer.json")
    tokenizer.add_tokens([f"[{i}]" for i in range(tokenizer.get_vocab_size(), 10_000)])
    tokenizer.save(f"{model}/tokenizer.json")
    return model


def copy_checkpoint(source, folder):
    return shutil.copytree(source, folder / "model")


def save_fine_tune(source, folder):
    """The same config and tokenizer, with other weights."""
    model = shutil.copytree(source, folder / "fine-tune")
    edit_weights(model, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].neg_())
    return str(model)


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in remove} | changes))


def edit_weights(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def oracle(model, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)


@torch.inference_mode()
def oracle_logits(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0].float()


def oracle_greedy(model, prompts, count):
    """Each prompt's next `count` tokens, past any EOS."""
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(prompt)) + list(prompt) for prompt in prompts])
    model.generation_config.eos_token_id = None
    output = model.generate(
        ids.clamp(min=0), attention_mask=(ids >= 0).long(), do_sample=False, max_new_tokens=count
    )
    return output[:, width:].tolist()


def assert_greedy(model, prompt, token_ids, tolerance):
    """Each token is the likeliest after those before it, but for a tie within the tolerance."""
    logits = oracle_logits(model, [*prompt, *token_ids])[len(prompt) - 1 : -1]
    shortfall = logits.max(1).values - logits[range(len(token_ids)), token_ids]
    assert shortfall.max() < tolerance


def assert_answers_match(model, prompts, answers, tolerance=1e-3):
    """Each token is the oracle's likeliest, and has the oracle's logprob."""
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = oracle_logits(model, prompt + answer.token_ids[:-1])[len(prompt) - 1 :]
        logprobs, token_ids = logits.log_softmax(1).max(1)
        assert answer.token_ids == token_ids.tolist()
        ours = torch.tensor([each.logprob for each in answer.logprobs])
        torch.testing.assert_close(ours, logprobs, rtol=0, atol=tolerance)
