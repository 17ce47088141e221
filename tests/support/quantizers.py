"""Writes quantized copies of a checkpoint, in the formats in which they are published.

Each writer changes the checkpoint in `folder`, and returns the values that its matrices then have.
"""

import json
import re
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import nn
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.checkpoints import edit_json, edit_weights, oracle

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the outputs in a word, from its lowest bits


def resave_as_held(folder):
    """Saves a model under the names that transformers has in memory, where experts are stacked."""
    model = oracle(folder, "auto")
    Path(folder, "model.safetensors").unlink()  # The model's tensors are mapped from this file.
    model.save_pretrained(folder, save_original_format=False)


def edit_quantization(folder, **changes):
    stored = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    edit_json(folder / "config.json", quantization_config=stored | changes)


def write_compressed(folder, groups, ignore=("lm_head",), **options):
    """Uses compressed-tensors as llm-compressor does, with scales from each group's extremes."""
    model = oracle(folder)
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore), **options)
    compressor, modules = _compress(model, config)
    (folder / "model.safetensors").unlink()  # The model's other tensors are mapped from this file.
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": module.weight.detach() for name, module in modules.items()}


def write_compressed_experts(folder, preset, modules):
    """transformers' experts are not linear layers, so as in llm-compressor each becomes one.

    The experts of a stack are stacked again, with their scales.
    """
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]})

    def quantize(weight):
        matrices = weight.view(-1, *weight.shape[-2:])
        layers = nn.Sequential(*(nn.Linear(*each.T.shape, bias=False) for each in matrices))
        for layer, matrix in zip(layers, matrices, strict=True):
            layer.weight.data = matrix
        compressor, _ = _compress(layers, config)
        states = [{k: v.clone() for k, v in layer.state_dict().items()} for layer in layers]
        join = torch.stack if weight.ndim == 3 else itemgetter(0)
        stored = {f".{key}": join([state[key] for state in states]) for key in states[0]}
        compressor.update_config(folder)
        compressor.decompress_model(layers)
        return stored, join([layer.weight.detach() for layer in layers])

    return replace_projections(folder, quantize, {}, modules)


def _compress(model, config):
    """Returns the compressor, and the quantized modules by name."""
    quantization.apply_quantization_config(model, config, show_progress=False)
    modules = {}
    for name, module in model.named_modules():
        for own_name, parameter in module.named_parameters(recurse=False):
            if own_name.endswith("_scale"):  # Calibration would set those of the activations.
                parameter.data.fill_(0.1)
        if hasattr(module, "weight_scale"):
            _set_scales(module, module.quantization_scheme.weights)
            modules[name] = module
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor, modules


def _set_scales(module, scheme):
    weight = module.weight.detach()
    if scheme.strategy == "block":
        rows, columns = scheme.block_structure
        padded = functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
        groups = padded.unfold(0, rows, rows).unfold(1, columns, columns).flatten(2)
    else:
        groups = weight.view(*module.weight_scale.shape, -1)
    global_scale = None
    if scheme.strategy == "tensor_group":
        global_scale = module.weight_global_scale.data = generate_gparam(*weight.aminmax())
    scales, zeros = calculate_qparams(*groups.aminmax(dim=-1), scheme, global_scale)
    module.weight_scale.data = scales
    if not scheme.symmetric:
        module.weight_zero_point.data = zeros


def write_compressed_with_act_order(folder):
    """The library no longer writes `weight_g_idx`, so this shuffles the inputs of what it wrote."""
    values = write_compressed(folder, {"W4A16_ASYM": ["Linear"]})

    def shuffle(tensors):
        for name, matrix in values.items():
            order = torch.randperm(matrix.shape[1])
            codes = unpack_from_int32(tensors[f"{name}_packed"], 4, matrix.shape)
            tensors[f"{name}_packed"] = pack_to_int32(codes[:, order], 4)
            tensors[f"{name}_g_idx"] = (order // 128).int()
            values[name] = matrix[:, order]

    edit_weights(folder, shuffle)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    [group] = config["config_groups"].values()
    group["weights"]["actorder"] = "group"
    edit_quantization(folder, **config)
    return values


def write_modelopt(folder, modules=None):
    """Model Optimizer's NVFP4 has the library's codes, under other names."""
    if modules:
        values = write_compressed_experts(folder, "NVFP4A16", modules)
    else:
        values = write_compressed(folder, {"NVFP4A16": ["Linear"]})

    def rename(tensors):
        for name in values:
            tensors[name] = tensors.pop(f"{name}_packed")
            tensors[f"{name}_scale_2"] = 1 / tensors.pop(f"{name}_global_scale").squeeze()

    edit_weights(folder, rename)
    edit_json(folder / "config.json", remove=["quantization_config"])
    edit_json(folder / "hf_quant_config.json", quantization={"quant_algo": "NVFP4"})
    return values


def write_fp8(folder, modules="_proj", **options):
    """Uses transformers, which leaves a matrix as it is unless it consists of whole blocks."""
    config = transformers.FineGrainedFP8Config(**options)
    quantizer = SimpleNamespace(quantization_config=config)

    def quantize(weight):
        stored = Fp8Quantize(quantizer).convert({".weight": weight})
        if len(stored) == 1:
            return stored, weight
        return stored, Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)

    return replace_projections(folder, quantize, config.to_dict(), modules)


def write_stacked_fp8(folder):
    """Quantizes the experts as transformers holds them, with a grid of scales for each."""
    config = transformers.FineGrainedFP8Config()
    quantizer = SimpleNamespace(quantization_config=config)
    values = {}

    def replace(tensors):
        for name in [name for name in tensors if tensors[name].ndim == 3 and "experts" in name]:
            stored = Fp8Quantize(quantizer).convert({name: tensors.pop(name)})
            values[name] = Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)
            tensors.update(stored)

    edit_weights(folder, replace)
    edit_quantization(folder, **config.to_dict())
    return values


def write_gptq(folder, modules="_proj", **options):
    config = {"bits": 4, "group_size": 128, "sym": True, "desc_act": False} | options
    bits = config["bits"]

    def quantize(weight):
        inputs = weight.shape[1]
        order = torch.randperm(inputs) if config["desc_act"] else torch.arange(inputs)
        groups = order // (inputs if config["group_size"] == -1 else config["group_size"])
        codes, scales, zeros, values = round_by_groups(weight, groups, bits, config["sym"])
        if config.get("checkpoint_format") == "gptq_v2":
            packed_zeros = pack_words(zeros.T, bits)
        elif bits == 3:
            packed_zeros = pack_words((zeros.T - 1) % 8, bits)
        else:
            packed_zeros = pack_words(zeros.T, bits) - pack_words(torch.ones_like(zeros.T), bits)
        stored = {".qweight": pack_words(codes, bits).T, ".qzeros": packed_zeros}
        return stored | {".scales": scales.T, ".g_idx": groups.int()}, values

    return replace_projections(folder, quantize, {"quant_method": "gptq", **config}, modules)


def write_awq(folder, group_size=128, modules="_proj"):
    def pack(matrix):
        return pack_words(matrix.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4)

    def quantize(weight):
        groups = torch.arange(weight.shape[1]) // group_size
        codes, scales, zeros, values = round_by_groups(weight, groups, 4, is_symmetric=False)
        return {".qweight": pack(codes), ".qzeros": pack(zeros), ".scales": scales.T}, values

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}
    return replace_projections(folder, quantize, config, modules)


def round_by_groups(weight, groups, bits, is_symmetric):
    """Returns the codes, scales, zero points and values. `groups` has each input's group."""
    members = [weight[:, groups == group] for group in groups.unique()]
    lowest = torch.stack([each.amin(1) for each in members], 1)
    highest = torch.stack([each.amax(1) for each in members], 1)
    scales = ((highest - lowest) / (2**bits - 1)).half()
    zeros = (-lowest / scales).round().clamp(0, 2**bits - 1).long()
    if is_symmetric:
        zeros.fill_(2 ** (bits - 1))
    else:
        # Real weights seldom have these zero points, and the first version of GPTQ cannot store 0.
        zeros[0] = 0
        zeros[5] = 2**bits - 1
    codes = ((weight / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, 2**bits - 1)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def pack_words(codes, bits):
    """Packs each row of unsigned codes into int32, lowest bits first."""
    return pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits)


def replace_projections(folder, quantize, config, modules="_proj"):
    """`quantize` returns a module's tensors by the ends of their names, and their values.

    `modules` is a regular expression for the ends of the modules' names.
    """
    values = {}

    def replace(tensors):
        for name in [name for name in tensors if re.search(rf"({modules})\.weight$", name)]:
            stored, values[name] = quantize(tensors.pop(name))
            for suffix, tensor in stored.items():
                tensors[name.removesuffix(".weight") + suffix] = tensor.contiguous()

    edit_weights(folder, replace)
    edit_quantization(folder, **config)
    return values


def write_mxfp4(folder):
    """Gives gpt-oss's experts random codes. The values are from transformers' dequantizer."""
    values = {}

    def quantize(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            num_experts, inputs, outputs = tensors.pop(name).shape
            grid = num_experts, outputs, inputs // 32
            blocks = torch.randint(256, (*grid, 16), dtype=torch.uint8)
            scales = torch.randint(119, 123, grid, dtype=torch.uint8)
            tensors.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    edit_weights(folder, quantize)
    floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": [*floats, "lm_head"]}
    edit_json(folder / "config.json", quantization_config=config)
    return values
