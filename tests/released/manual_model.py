"""The code on models in the release's docs/python.md."""

import hexpert

model = hexpert.Model("HuggingFaceTB/SmolLM2-135M-Instruct:q8_0", context=2048)
assert model.detokenize(model.tokenize("Hello, world")) == "Hello, world"

for text in model.generate("Once upon a time", max_tokens=20, stop="\n"):
    print(text, end="", flush=True)

messages = [{"role": "user", "content": "What is the capital of France?"}]
reply = model.chat(messages, max_tokens=40, sampling=hexpert.Sampling(temperature=0))
print("".join(reply), reply.finish_reason)
messages.append(reply.message())
model.close()
