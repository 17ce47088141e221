"""Answers a question from text files, with three models behind one address.

    python examples/python/rag.py http://127.0.0.1:8000 "How do I set an API key?" docs/*.md

examples/README.md says how to start the server. This needs `pip install openai`.
"""

import os
import sys
from pathlib import Path

from openai import OpenAI

NUM_CANDIDATES = 20
NUM_PASSAGES = 3
BATCH_SIZE = 2048  # the most inputs in one call
# An empty name means the server's first model that can do the job.
ANY_MODEL = ""

url, question, *filenames = sys.argv[1:]
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("NANOSERVE_API_KEY", "none"))


def embed(texts):
    for start in range(0, len(texts), BATCH_SIZE):
        batch = texts[start : start + BATCH_SIZE]
        reply = client.embeddings.create(
            model=ANY_MODEL, input=batch, extra_body={"truncate": True}
        )
        yield from (item.embedding for item in reply.data)


# 1. Index the files, a paragraph at a time.
texts = [Path(name).read_text(encoding="utf-8-sig") for name in filenames]
paragraphs = [part.strip() for text in texts for part in text.split("\n\n") if part.strip()]
index = dict(zip(paragraphs, embed(paragraphs), strict=True))

# 2. Retrieve the nearest paragraphs. For normalized embeddings, the dot product is the cosine.
[query] = embed([question])
similarity = {
    paragraph: sum(a * b for a, b in zip(query, embedding, strict=True))
    for paragraph, embedding in index.items()
}
candidates = sorted(similarity, key=similarity.get, reverse=True)[:NUM_CANDIDATES]

# 3. Rerank them. OpenAI's client has no method for this route, but it can post to any.
body = {"query": question, "documents": candidates, "top_n": NUM_PASSAGES, "truncate": True}
results = client.post("/rerank", body=body, cast_to=object)["results"]
passages = [candidates[result["index"]] for result in results]
for passage in passages:
    print("Source:", " ".join(passage.split())[:100], file=sys.stderr)

# 4. Answer from the best ones.
prompt = "\n\n".join([*passages, f"Answer from the text above. {question}"])
messages = [{"role": "user", "content": prompt}]
for chunk in client.chat.completions.create(
    model=ANY_MODEL, messages=messages, temperature=0, max_tokens=200, stream=True
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
