"""Asks a chat model in two ways, in the style of a model card."""

from vllm import LLM, SamplingParams

llm = LLM(
    model="Qwen/Qwen3-8B",
    tensor_parallel_size=1,
    max_model_len=1024,
    trust_remote_code=True,
    enable_prefix_caching=True,
)
tokenizer = llm.get_tokenizer()
sampling_params = SamplingParams(
    temperature=0.6, top_p=0.95, top_k=20, seed=7, stop_token_ids=[tokenizer.eos_token_id]
)
sampling_params.max_tokens = 24

messages = [
    {"role": "system", "content": "Answer in one sentence."},
    {"role": "user", "content": "Do I need an umbrella in Bergen?"},
]
city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools = [{"type": "function", "function": {"name": "forecast", "parameters": city}}]

token_ids = tokenizer.apply_chat_template(
    messages, tools=tools, add_generation_prompt=True, enable_thinking=False, return_dict=False
)
by_hand = llm.generate([{"prompt_token_ids": token_ids}], sampling_params=sampling_params)
print(by_hand[0].outputs[0].text)

outputs = llm.chat(
    messages,
    sampling_params=sampling_params,
    tools=tools,
    chat_template_kwargs={"enable_thinking": False},
    use_tqdm=False,
)
print(outputs[0].outputs[0].text)
