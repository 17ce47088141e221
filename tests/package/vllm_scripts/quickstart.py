"""Continues a few prompts, in the style of vLLM's first example."""

from vllm import LLM, SamplingParams

prompts = ["The tallest mountain is", "A good breakfast has", "Rain falls because"]
sampling_params = SamplingParams(temperature=0, top_p=0.9, max_tokens=12, logprobs=2)

llm = LLM(model="facebook/opt-125m", dtype="auto", gpu_memory_utilization=0.8, seed=0)
outputs = llm.generate(prompts, sampling_params)
for output in outputs:
    choice = output.outputs[0]
    print(f"{output.prompt!r} -> {choice.text!r} ({choice.finish_reason})")
    for token_id, candidates in zip(choice.token_ids, choice.logprobs, strict=True):
        print(f"  {candidates[token_id].decoded_token!r}: {candidates[token_id].logprob:.3f}")

from_ids = llm.generate({"prompt_token_ids": outputs[0].prompt_token_ids}, sampling_params)
print(from_ids[0].outputs[0].text, from_ids[0].outputs[0].cumulative_logprob)
