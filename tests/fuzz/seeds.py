"""Writes small valid inputs for each fuzzer to start from: seeds.py FOLDER."""

import json
import runpy
import sys
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

WIDTH = 8
EXPERTS = 2
TOKENS = ["<|end|>", "a", "b", "c", "ab", "abc", "Ġ", "▁", "<0x0A>", "<unk>"]
ARCHITECTURES = ["llama", "qwen2", "qwen3", "qwen3moe", "granitemoe"]
MODEL_TYPES = ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "granitemoe"]
MODEL_TYPES += ["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "gpt_oss", "gemma4_text"]
MODEL_TYPES += ["qwen3_5_text", "qwen3_5_moe_text"]
REPLIES = [
    '<think>a</think>b<tool_call>{"name": "f", "arguments": {"s": "\\n"}}</tool_call>',
    "<tool_call><function=f><parameter=s>\na\n</parameter><parameter=n>1</parameter></function>",
    "<tool_call>f<arg_key>n</arg_key><arg_value>[1]</arg_value></tool_call>",
    '<|python_tag|>{"parameters": {}, "name": "f"}<|tool_call|>[{"name": "f"}]',
    '[THINK]a[/THINK][TOOL_CALLS]f[CALL_ID]1[ARGS]{}[TOOL_CALLS][{"name": "f"}]',
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{}\n```<｜tool▁call▁end｜>",
    "<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}<|tool_call_end|>",
    '<|channel>thought a<channel|><|tool_call>call:f{s:<|"|>a<|"|>,n:[1]}<tool_call|>',
    "<|channel|>analysis<|message|>a<|end|><|start|> to=functions.f<|constrain|>json<|message|>{}",
]


def tensor_shapes(architecture: str) -> dict[str, tuple[int, ...]]:
    vector, matrix = (WIDTH,), (WIDTH, WIDTH)
    layer: dict[str, tuple[int, ...]] = {"attn_norm": vector, "ffn_norm": vector}
    layer |= {f"attn_{name}": matrix for name in ("q", "k", "v", "output")}
    if architecture.startswith("qwen3"):
        layer |= {"attn_q_norm": vector, "attn_k_norm": vector}
    if architecture.endswith("moe"):
        layer["ffn_gate_inp"] = (EXPERTS, WIDTH)
        layer |= {f"ffn_{name}_exps": (EXPERTS, *matrix) for name in ("gate", "up", "down")}
    else:
        layer |= {f"ffn_{name}": matrix for name in ("gate", "up", "down")}
    own = {"token_embd": (len(TOKENS), WIDTH), "output_norm": vector, "rope_freqs": (WIDTH // 2,)}
    return own | {f"blk.0.{name}": shape for name, shape in layer.items()}


def add_vocabulary(writer: gguf.GGUFWriter, kind: str) -> None:
    writer.add_tokenizer_model(kind)
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(TOKENS)
    writer.add_token_types([3, 1, 1, 1, 1, 1, 1, 1, 6, 2])
    writer.add_token_scores([-float(i) for i in range(len(TOKENS))])
    writer.add_token_merges(["a b", "ab c"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.add_add_bos_token(True)


def write_model(path: Path, architecture: str) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_custom_alignment(8)
    writer.add_block_count(1)
    writer.add_context_length(64)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count([1])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(2.0)
    writer.add_logit_scale(2.0)
    if architecture.endswith("moe"):
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(1)
    add_vocabulary(writer, "llama" if architecture == "llama" else "gpt2")
    for name, shape in tensor_shapes(architecture).items():
        writer.add_tensor(f"{name}.weight", np.ones(shape, "f4" if len(shape) == 1 else "f2"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def config(model_type: str, rope_type: str) -> dict[str, object]:
    sizes = ["hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size", "head_dim"]
    counts = ["num_hidden_layers", "num_attention_heads", "num_experts", "num_experts_per_tok"]
    sizes += ["v_head_dim", "qk_nope_head_dim", "q_lora_rank", "shared_expert_intermediate_size"]
    counts += ["n_group", "topk_group", "n_shared_experts", "routed_scaling_factor"]
    factors = ["factor", "low_freq_factor", "high_freq_factor", "mscale", "mscale_all_dim"]
    return {
        "model_type": model_type,
        "max_position_embeddings": 64,
        "norm_topk_prob": True,
        "rope_parameters": {"rope_type": rope_type, **dict.fromkeys(factors, 2.0)},
        **dict.fromkeys(sizes, WIDTH),
        **dict.fromkeys(counts, 2),
    }


def write_chat_seeds(root: Path) -> None:
    families = runpy.run_path(str(Path(__file__).parents[1] / "python/families.py"))["FAMILIES"]
    for name, (_, template) in families.items():
        (root / "template" / name).write_text(template)
    for number, reply in enumerate(REPLIES):
        for convention in range(10):
            (root / "reply" / f"{number}-{convention}").write_text(chr(convention) + reply)


def write_grammar_seeds(root: Path) -> None:
    make = runpy.run_path(str(Path(__file__).parents[1] / "python/random_schemas.py"))
    for seed in range(120):
        text = json.dumps(make["random_schema"](seed))
        (root / "grammar" / f"schema-{seed}").write_text(chr(seed % 3) + text)
    for number, pattern in enumerate(make["PATTERNS"]):
        (root / "grammar" / f"regex-{number}").write_text(chr(3) + pattern)


def main(root: Path) -> None:
    for fuzzer in ("gguf", "model", "safetensors", "config", "template", "reply", "grammar"):
        (root / fuzzer).mkdir(parents=True, exist_ok=True)
    for architecture in ARCHITECTURES:
        write_model(root / "gguf" / architecture, architecture)
        write_model(root / "model" / architecture, architecture)
    tensors = {kind: np.ones((2, 3), kind) for kind in ("f4", "f2", "i1")}
    save_file(tensors, root / "safetensors/mixed", metadata={"format": "pt"})
    for model_type in MODEL_TYPES:
        for rope_type in ("linear", "yarn", "llama3"):
            text = json.dumps(config(model_type, rope_type))
            (root / "config" / f"{model_type}-{rope_type}").write_text(text)
    write_chat_seeds(root)
    write_grammar_seeds(root)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
