"""Random LoRA adapters, written by PEFT itself, and PEFT as their oracle."""

import shutil

import peft
import torch

from tests.support.checkpoints import oracle


def save_adapter(folder, model, seed=0, **options):
    torch.manual_seed(seed)
    given = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options
    adapted = peft.get_peft_model(oracle(model), peft.LoraConfig(**given))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:  # PEFT starts these at 0
            parameter.data.normal_(0, 0.2)
    adapted.save_pretrained(folder)
    return folder


def replace_adapter(folder, name, by):
    shutil.copytree(folder / by, folder / ".new")
    (folder / name).rename(folder / ".old")
    (folder / ".new").rename(folder / name)


def adapted_oracle(model, adapter):
    return peft.PeftModel.from_pretrained(oracle(model), adapter)
