"""LoRA adapters, against PEFT."""

import json
import math
import random
import shutil
import urllib.request

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from nanoserve import LLM, Client, NanoserveError
from nanoserve.common.api.completion import join
from nanoserve.common.config.adapter_files import CONFIG, WEIGHTS, AdapterFiles
from nanoserve.kernels.cpu.library import usable_instruction_sets
from nanoserve.scheduler_svc.running_set import AdapterSlots
from tests.support.adapters import adapted_oracle, replace_adapter, save_adapter
from tests.support.checkpoints import (
    edit_json,
    oracle,
    oracle_greedy,
    oracle_logits,
    save_checkpoint,
)
from tests.support.local import all_logits, answers_despite_failures, greedy
from tests.support.servers import run_cli, serve

TOKENS = random.Random(0).choices(range(256), k=70)
ADAPTERS = {
    "plain": {},
    "few": {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1], "r": 1},
    "rs": {"use_rslora": True, "r": 19, "lora_alpha": 2},
    "patterns": {"rank_pattern": {"k_proj": 7}, "alpha_pattern": {r"layers.0.mlp.up_proj": 3}},
}


@pytest.fixture(scope="module")
def lora_dir(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, (name, options) in enumerate(ADAPTERS.items()):
        save_adapter(folder / name, tiny_model, seed, **options)
    return folder


@pytest.fixture
def own_dir(lora_dir, tmp_path):
    return shutil.copytree(lora_dir, tmp_path / "adapters")


@pytest.fixture(scope="module")
def expected(tiny_model, lora_dir):
    models = {
        name: adapted_oracle(tiny_model, lora_dir / name).merge_and_unload() for name in ADAPTERS
    }
    answers = {
        n: oracle_greedy(m, [TOKENS], 12)[0] for n, m in {"": oracle(tiny_model), **models}.items()
    }
    assert len(set(map(tuple, answers.values()))) == len(answers)
    return answers


def assert_matches_peft(model, adapter, tokens=TOKENS, **settings):
    variant = {
        "adapter": adapter.name,
        "adapter_digest": AdapterFiles(adapter.parent).digest(adapter.name),
    }
    ours = all_logits(model, tokens, variant, lora_dir=adapter.parent, **settings)
    assert_close(ours, oracle_logits(adapted_oracle(model, adapter), tokens), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ADAPTERS)
def test_logits_match_peft(tiny_model, lora_dir, name):
    for kernels in *usable_instruction_sets(), "reference":
        assert_matches_peft(tiny_model, lora_dir / name, cpu_kernels=kernels)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles where there is a GPU")
def test_logits_match_peft_on_the_interpreted_triton_kernels(tiny_model, lora_dir):
    settings = {"attention_backend": "triton", "max_num_seqs": 1, "max_lora_rank": 16}
    assert_matches_peft(tiny_model, lora_dir / "patterns", TOKENS[:6], **settings)


def test_on_projections_that_are_stored_fused(tmp_path):
    model = save_checkpoint(tmp_path / "phi3", "phi3")
    assert_matches_peft(model, save_adapter(tmp_path / "adapters/a", model))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_loras": 1, "num_kvcache_blocks": 11, "max_num_batched_tokens": 20},
        pytest.param({"tensor_parallel_size": 2, "max_loras": 3}, marks=pytest.mark.slow),
    ],
    ids=["together", "in-turns", "two-ranks"],
)
def test_adapters_and_the_base_share_a_batch_but_no_block(tiny_model, lora_dir, expected, settings):
    names = [*expected, *reversed(expected)]
    with LLM(tiny_model, lora_dir=lora_dir, **settings) as llm:
        answers = llm.generate([TOKENS] * len(names), greedy(12), model=names)
    assert [each.token_ids for each in answers] == [expected[name] for name in names]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_answer_is_the_same_in_any_batch(tiny_model, lora_dir, dtype):
    llm = LLM(tiny_model, lora_dir=lora_dir, dtype=dtype)
    jobs, params = (
        [(TOKENS[i : i + 9], [*ADAPTERS, ""][i % 5]) for i in range(23)],
        greedy(4, logprobs=1),
    )
    alone = [llm.generate(prompt, params, model=name)[0].logprobs for prompt, name in jobs]
    prompts, names = zip(*jobs, strict=True)
    assert [each.logprobs for each in llm.generate(prompts, params, model=names)] == alone


def test_a_replaced_adapter_serves_new_requests_while_the_old_one_finishes(
    tiny_model, own_dir, expected
):
    llm = LLM(tiny_model, lora_dir=own_dir)
    ids, pieces = [llm.add_request(TOKENS, greedy(12), model="plain")], llm.step()
    replace_adapter(own_dir, "plain", by="rs")
    ids.append(llm.add_request(TOKENS, greedy(12), model="plain"))
    while not llm.is_finished():
        pieces += llm.step()
    answers = [join([each for each in pieces if each.request_id == own]) for own in ids]
    assert [each.token_ids for each in answers] == [expected["plain"], expected["rs"]]


def config(**changes):
    return lambda folder: edit_json(folder / CONFIG, **changes)


def tensors(change):
    def edit(folder):
        stored = {name: each.clone() for name, each in load_file(folder / WEIGHTS).items()}
        change(stored, min(stored))
        save_file(stored, folder / WEIGHTS)

    return edit


def cut(filename):
    return lambda folder: (folder / filename).write_bytes((folder / filename).read_bytes()[:-9])


def one_too_deep(stored, name):
    for each in name, name.replace("_A", "_B"):
        stored[each.replace("layers.0", "layers.9")] = stored[each].clone()


def in_a_second_stack(stored, name):
    for each in name, name.replace("_A", "_B"):
        stored[each.replace(".layers.", ".other.layers.")] = stored[each].clone()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (config(use_dora=True), f"{CONFIG}: use_dora is not supported"),
        (config(modules_to_save=["lm_head"]), f"{CONFIG}: modules_to_save is not supported"),
        (config(peft_type="IA3"), f"{CONFIG}: peft_type 'IA3' is not supported"),
        (config(init_lora_weights="pissa"), f"{CONFIG}: init_lora_weights 'pissa'"),
        (config(lora_alpha="8"), f"{CONFIG}: lora_alpha must be a positive float"),
        (config(rank_pattern={"(": 4}), f"{CONFIG}: missing )"),
        (config(rank_pattern={"a{99999999999999999999}": 4}), f"{CONFIG}: the repetition number"),
        (
            tensors(lambda stored, _: [stored.pop(n) for n in list(stored) if ".1." in n]),
            f"'layers.1.self_attn.q_proj' is missing, though {CONFIG} targets it",
        ),
        (config(r=5), f"has rank 4; {CONFIG} says 5"),
        (cut(CONFIG), f"{CONFIG}: it is not valid JSON"),
        (cut(WEIGHTS), f"{WEIGHTS}: it cannot be read"),
        (tensors(lambda stored, name: stored.pop(name)), "down_proj' has only lora_B"),
        (tensors(lambda stored, name: stored.clear()), f"{WEIGHTS}: it holds no tensor"),
        (tensors(lambda stored, name: stored[name].fill_(math.nan)), "must hold finite"),
        (
            tensors(lambda stored, name: stored.update({name: torch.ones(4, 9)})),
            "weight of [72, 9]; this model's is [72, 101]",
        ),
        (tensors(in_a_second_stack), "several of its modules end in 'layers.0.mlp.down_proj'"),
        (tensors(one_too_deep), "'layers.9.mlp.down_proj' is not a layer of this model"),
        (
            lambda folder: replace_adapter(folder.parent, "plain", by="rs"),
            "its rank is 19, and max_lora_rank is 16",
        ),
    ],
)
def test_a_bad_adapter_fails_alone_and_works_once_mended(
    tiny_model, lora_dir, own_dir, expected, damage, message
):
    damage(own_dir / "plain")
    llm = LLM(tiny_model, lora_dir=own_dir, max_lora_rank=16, max_loras=1)
    names = "few", "plain", "", "plain", "few"
    answers = answers_despite_failures(llm.generate, [TOKENS] * 5, greedy(12), model=names)
    assert [each.token_ids for each in answers] == [
        [] if n == "plain" else expected[n] for n in names
    ]
    assert answers[1].error.reason == "BAD_ADAPTER"
    assert answers[1].error.message.startswith("adapter 'plain': ")
    assert message in answers[1].error.message
    shutil.copytree(lora_dir / "plain", own_dir / "plain", dirs_exist_ok=True)
    assert llm.generate(TOKENS, greedy(12), model="plain")[0].token_ids == expected["plain"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tiny_model, own_dir, expected, encoding):
    (path := own_dir / "plain" / CONFIG).write_text(path.read_text(), encoding, newline="\r\n")
    [answer] = LLM(tiny_model, lora_dir=own_dir).generate(TOKENS, greedy(12), model="plain")
    assert answer.token_ids == expected["plain"]


def test_only_the_folders_own_subfolders_can_be_named(tiny_model, own_dir):
    shutil.copytree(own_dir / "plain", own_dir / ".hidden")
    (own_dir / "few" / WEIGHTS).unlink()
    llm = LLM(tiny_model, lora_dir=own_dir)
    for name in "nope", ".hidden", "../adapters/plain", str(own_dir / "plain"), "plain/", ".":
        with pytest.raises(NanoserveError, match=r"is not served here.*'few', 'patterns'"):
            llm.generate("a", model=name)
    with pytest.raises(NanoserveError, match=f"adapter 'few': cannot read {WEIGHTS}: No such file"):
        llm.generate("a", model="few")
    with pytest.raises(NanoserveError, match=r"lora_dir .* is not a folder"):
        LLM(tiny_model, lora_dir=own_dir / "nope")


def test_the_base_model_passes_those_that_wait_for_a_slot_and_no_adapter_does(tiny_model, lora_dir):
    llm = LLM(tiny_model, lora_dir=lora_dir, max_loras=1, max_num_seqs=3)
    names = "plain", "few", "few", "few", "plain", ""
    ids = [llm.add_request("a", greedy(5), model=name) for name in names]
    assert [piece.request_id for piece in llm.step()] == [ids[0], ids[5]]


def test_slots_keep_the_adapters_that_were_used_last():
    slots = AdapterSlots(2)
    a, b = slots.take("a"), slots.take("b")
    assert (slots.has_room("a"), slots.has_room("c")) == (True, False)
    slots.release("b")
    slots.release("a")
    assert (slots.take("c"), slots.take("a")) == (b, a)


@pytest.mark.slow
def test_a_server_takes_new_adapters_and_keeps_them_through_restarts(endless_model, tmp_path):
    params = greedy(3000)
    with (
        serve(
            endless_model,
            "--lora-dir",
            tmp_path,
            "--served-model-name",
            "base",
            "--max-seq-len",
            4096,
        ) as server,
        Client(server.address) as client,
    ):
        assert not client.model_info().adapters
        adapter = save_adapter(tmp_path / "new", endless_model)
        whole = client.generate(TOKENS, params, model="new").token_ids
        merged = adapted_oracle(endless_model, adapter).merge_and_unload()
        assert whole[:12] == oracle_greedy(merged, [TOKENS], 12)[0]
        for service in "worker", "scheduler":
            first = next(pieces := client.stream(TOKENS, params, model="new"))
            server.child(service).kill()
            assert join([first, *pieces]).token_ids == whole

        listed = json.load(urllib.request.urlopen(f"{server.http}/v1/models"))["data"]
        assert [(each["id"], each["parent"]) for each in listed] == [
            ("base", None),
            ("new", "base"),
        ]
        body = json.dumps(
            {"model": "new", "prompt": "hi", "temperature": 0, "max_tokens": 8}
        ).encode()
        reply = json.load(urllib.request.urlopen(f"{server.http}/v1/completions", body))
        flags = "--adapter=new", "--temperature=0", "--max-tokens=8", "--server", server.address
        printed = run_cli("generate", "hi", *flags)
        assert (reply["model"], reply["choices"][0]["text"].split()) == (
            "new",
            printed.stdout.split(),
        )

        edit_json(adapter / CONFIG, use_dora=True)
        with pytest.raises(NanoserveError, match="use_dora is not supported"):
            client.generate("a", params, model="new")
