"""The settings that choose a model, its adapters, and how its text is handled."""

from dataclasses import dataclass

from nanoserve.common.config.declarations.declare import (
    ROUTER,
    ROUTER_AND_WORKER,
    ROUTER_NOT_LLM,
    WORKER,
    setting,
)


@dataclass(frozen=True)
class ModelSettings:
    """What is served, and under which name."""

    # The model, and how text goes in and out.
    model: str = setting(
        "",
        str,
        ROUTER_AND_WORKER,
        "The name of a model on the Hugging Face Hub, or the path of a local model folder or GGUF "
        "file. A tag, as in OWNER/REPO:Q4_K_M, chooses among several GGUF files.",
    )
    models: str | None = setting(
        None,
        str,
        ROUTER_NOT_LLM,
        "Several models to serve behind one address, in place of model, with spaces between them. "
        "Settings for one model follow its name, as in OWNER/REPO,dtype=float32,revision=v2.",
    )
    revision: str | None = setting(
        None,
        str,
        ROUTER_AND_WORKER,
        "The branch, tag or commit of a model on the Hub. Default: main.",
    )
    served_model_name: str | None = setting(
        None,
        str,
        ROUTER,
        "The model name that clients put in their requests, or a list of such names. Metrics use "
        "the first. Default: the value of model.",
    )
    tokenizer: str | None = setting(
        None,
        str,
        WORKER,
        "A folder or a Hub name whose tokenizer and chat template replace the model's own, also "
        "those of a GGUF file.",
    )
    tokenizer_revision: str | None = setting(
        None,
        str,
        WORKER,
        "The branch, tag or commit of the tokenizer on the Hub. Default: main, or revision for the "
        "model's own.",
    )
    chat_template: str | None = setting(
        None,
        str,
        ROUTER,
        "A Jinja file, or a template's text, to use in place of the model's own chat template.",
    )
    default_chat_template_kwargs: str | None = setting(
        None,
        str,
        ROUTER,
        "A JSON object of variables for the chat template, which a request's own override.",
    )
    tool_format: str = setting(
        "auto",
        str,
        ROUTER,
        "The format in which the model writes tool calls. auto detects it from the chat template.",
        choices=(
            *("auto", "hermes", "llama3", "qwen_xml", "gemma4", "harmony", "mistral"),
            *("mistral_args", "glm", "deepseek_v3", "deepseek_v3_1", "deepseek_v3_2"),
            *("deepseek_v4", "deepseek_v4_1", "granite3", "phi4_mini"),
        ),
    )
    reasoning_format: str = setting(
        "auto",
        str,
        ROUTER,
        "The format in which the model writes its reasoning. auto detects it from the chat "
        "template.",
        choices=("auto", "think", "mistral", "gemma4", "harmony", "muse", "inkling"),
    )
    sampling_defaults: str = setting(
        "model",
        str,
        ROUTER,
        "The source of the default temperature, top_p, top_k, min_p and repetition_penalty. "
        "neutral samples from the unchanged logits, whatever generation_config.json says.",
        choices=("model", "neutral"),
    )
    override_generation_config: str | None = setting(
        None,
        str,
        ROUTER,
        "A JSON object whose keys replace those of the model's generation_config.json, which "
        "holds the default sampling parameters.",
    )
    seed: int | None = setting(
        None,
        int,
        ROUTER,
        "Makes a whole run repeatable: requests without a seed get theirs from this one, in the "
        "order of their arrival. Default: random seeds.",
        minimum=0,
        maximum=2**63 - 1,
    )
    allow_control_tokens: bool = setting(
        False,
        bool,
        ROUTER,
        "Tokenize special tokens that appear in chat messages as special tokens, and not as plain "
        "text. Set this only if you trust the clients.",
    )

    # Weights and LoRA adapters.
    load_format: str = setting(
        "safetensors",
        str,
        ROUTER_AND_WORKER,
        "How weights are loaded. The default reads the model's files, GGUF too. dummy uses random "
        "weights and needs only config.json, which is useful for measuring speed.",
        choices=("safetensors", "dummy"),
    )
    model_impl: str = setting(
        "auto",
        str,
        WORKER,
        "The code that runs the model. native is nanoserve's own or a plug-in's, and transformers "
        "is that library's modules on nanoserve's kernels. auto prefers native.",
        choices=("auto", "native", "transformers"),
    )
    lora_dir: str | None = setting(
        None,
        str,
        ROUTER_AND_WORKER,
        "A folder of LoRA adapters in PEFT's format, with a subfolder for each. A request selects "
        "one by giving the subfolder's name as its model.",
    )
    lora_modules: str | None = setting(
        None,
        str,
        ROUTER_AND_WORKER,
        "LoRA adapters outside lora_dir, each as NAME=PATH, with spaces between them. With "
        "nanoserve serve, PATH may also be a repository on the Hub.",
    )
    max_loras: int = setting(
        8,
        int,
        WORKER,
        "The maximum number of LoRA adapters that are loaded at the same time.",
        maximum=256,
    )
    max_lora_rank: int = setting(
        64, int, WORKER, "The highest LoRA rank that an adapter may have.", maximum=1024
    )
