"""Three of the tiny models without PyTorch: random checkpoints, and a forward pass in float64.

Their weights are BF16 values, so an F32 file and a BF16 file hold the same model.
"""

import json

import numpy as np
import safetensors.numpy
import tiny_models
from tiny_models import COMMON, MODELS, VOCABULARY, make_tokenizer

MODEL_TYPES = {"llama-biases": "llama", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}


def config_of(name, **overrides):
    prefix, settings = MODELS[name]
    kind = {"architectures": [f"{prefix}ForCausalLM"], "model_type": MODEL_TYPES[name]}
    return {**kind, **COMMON, **settings, "rope_scaling": None, **overrides}


def layer_shapes(config):
    hidden, head = config["hidden_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    yield "input_layernorm.weight", [hidden]
    yield "post_attention_layernorm.weight", [hidden]
    sizes = {"q": [q, hidden], "k": [kv, hidden], "v": [kv, hidden], "o": [hidden, q]}
    for part, shape in sizes.items():
        yield f"self_attn.{part}_proj.weight", shape
        if config.get("attention_bias"):
            yield f"self_attn.{part}_proj.bias", shape[:1]
    if config["model_type"] != "llama":
        yield "self_attn.q_norm.weight", [head]
        yield "self_attn.k_norm.weight", [head]
    experts = [f"mlp.experts.{index}" for index in range(config.get("num_experts", 0))]
    if experts:
        yield "mlp.gate.weight", [len(experts), hidden]
    intermediate = config["moe_intermediate_size" if experts else "intermediate_size"]
    for mlp in experts or ["mlp"]:
        yield f"{mlp}.gate_proj.weight", [intermediate, hidden]
        yield f"{mlp}.up_proj.weight", [intermediate, hidden]
        yield f"{mlp}.down_proj.weight", [hidden, intermediate]


def shapes(config):
    yield "model.embed_tokens.weight", [VOCABULARY, config["hidden_size"]]
    yield "model.norm.weight", [config["hidden_size"]]
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", [VOCABULARY, config["hidden_size"]]
    for layer in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{layer}.{key}", shape) for key, shape in layer_shapes(config))


def build(name, folder, **overrides):
    """Writes the model to `folder` in F32, and returns it."""
    config, weights = config_of(name, **overrides), {}
    random = np.random.default_rng(sum(name.encode()))
    for key, shape in shapes(config):
        noise = random.standard_normal(shape, np.float32)
        values = 1 + noise / 5 if "norm" in key else noise / (3 if "bias" in key else 16)
        weights[key] = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    make_tokenizer().save_pretrained(folder)
    return Model(config, weights)


def build_any(name, folder):
    """Leaves the other architectures to PyTorch."""
    (build if name in MODEL_TYPES else tiny_models.build)(name, folder)


def softmax(x):
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


class Model:
    def __init__(self, config, weights):
        self.config = config
        self.weights = weights

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def rms_norm(self, name, x):
        squares = (x**2).mean(axis=-1, keepdims=True) + self.config["rms_norm_eps"]
        return x / np.sqrt(squares) * self.weights[f"{name}.weight"]

    def heads(self, name, x):
        """[heads, tokens, head size]; queries and keys are normalized and rotated."""
        size = self.config["head_dim"]
        y = self.linear(f"{name}_proj", x).reshape(len(x), -1, size).swapaxes(0, 1)
        if name.endswith("v"):
            return y
        if f"{name}_norm.weight" in self.weights:
            y = self.rms_norm(f"{name}_norm", y)
        speeds = self.config["rope_theta"] ** -(np.arange(0, size, 2) / size)
        first, second = np.split(y, 2, axis=-1)
        turned = (first + 1j * second) * np.exp(1j * np.outer(np.arange(len(x)), speeds))
        return np.concatenate([turned.real, turned.imag], axis=-1)

    def attention(self, name, x):
        q, k, v = (self.heads(f"{name}.{part}", x) for part in "qkv")
        k, v = (part.repeat(len(q) // len(k), axis=0) for part in (k, v))
        scores = q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1])
        mixed = softmax(np.where(np.tri(len(x)), scores, -np.inf)) @ v
        return self.linear(f"{name}.o_proj", mixed.swapaxes(0, 1).reshape(len(x), -1))

    def mlp(self, name, x):
        gate, up = self.linear(f"{name}.gate_proj", x), self.linear(f"{name}.up_proj", x)
        return self.linear(f"{name}.down_proj", gate / (1 + np.exp(-gate)) * up)

    def moe(self, name, x):
        """Also gives how close each token came to another expert."""
        logits, top_k = self.linear(f"{name}.gate", x), self.config["num_experts_per_tok"]
        runner_up, last = np.sort(logits)[:, [-top_k - 1, -top_k]].T
        shares = softmax(np.where(logits >= last[:, None], logits, -np.inf))
        outputs = [self.mlp(f"{name}.experts.{index}", x) for index in range(shares.shape[1])]
        return np.einsum("te,eth->th", shares, outputs), last - runner_up

    def forward(self, ids):
        """The logits, and each token's narrowest margin in routing."""
        x = self.weights["model.embed_tokens.weight"][ids].astype(np.float64)
        margins = np.full(len(ids), np.inf)
        for index in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            x += self.attention(f"{layer}.self_attn", self.rms_norm(f"{layer}.input_layernorm", x))
            normed = self.rms_norm(f"{layer}.post_attention_layernorm", x)
            if "num_experts" in self.config:
                added, margin = self.moe(f"{layer}.mlp", normed)
                margins = np.minimum(margins, margin)
            else:
                added = self.mlp(f"{layer}.mlp", normed)
            x += added
        head = "model.embed_tokens" if self.config["tie_word_embeddings"] else "lm_head"
        return self.linear(head, self.rms_norm("model.norm", x)), margins
