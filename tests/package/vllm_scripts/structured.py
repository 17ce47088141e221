"""Labels a text and extracts a record from it, in the style of vLLM's structured outputs."""

from typing import Literal

from pydantic import BaseModel
from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams


class Ticket(BaseModel):
    model_config = {"extra": "forbid"}

    team: Literal["billing", "shipping"]
    urgent: bool


llm = LLM(model="Qwen/Qwen2.5-3B-Instruct", max_model_len=512, enforce_eager=True)
complaint = "My parcel is two weeks late."

mood = StructuredOutputsParams(choice=["angry", "calm"])
record = StructuredOutputsParams(json=Ticket.model_json_schema())
outputs = llm.generate(
    prompts=[f"{complaint}\nThe writer is ", f"{complaint}\nAs a ticket in JSON: "],
    sampling_params=[
        SamplingParams(structured_outputs=mood, n=3),
        SamplingParams(structured_outputs=record, max_tokens=100),
    ],
)
moods = [choice.text for choice in outputs[0].outputs]
ticket = Ticket.model_validate_json(outputs[1].outputs[0].text)
print(moods, ticket)
