"""Heads for multi-token prediction, converted from checkpoints and held to transformers."""

import copy
import re
import subprocess

import gguf_edit
import numpy as np
import pytest
import tiny_models
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer, MtpLayerHC

DRAFTS = 3
LENGTH = 75  # past a page, and past Gemma's window
QWEN_NAMES = {
    "eh_proj.": "mtp.fc.",
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "post_norm.": "mtp.norm.",
    "mtp_block.": "mtp.layers.0.",
    "e_proj.": "mtp.fc_embedding.",
    "h_proj.": "mtp.fc_hidden.",
    "hyper_connection_mixer.": "mtp.hyper_connection_mixer.",
}
DEEPSEEK_NAMES = {
    "eh_proj.": "model.layers.2.eh_proj.",
    "enorm.": "model.layers.2.enorm.",
    "hnorm.": "model.layers.2.hnorm.",
    "post_norm.": "model.layers.2.shared_head.norm.",
    "mtp_block.": "model.layers.2.",
}


def make_head(model):
    """Layer 1 has full attention and any experts, in all of these models."""
    layer = type(model.model.layers[1])
    if mixer := getattr(model.model, "hyper_connection_mixer", None):
        head = MtpLayerHC(model.config, layer, type(mixer.hc_norm), type(mixer), 1).eval()
    else:
        head = MtpLayer(model.config, layer, type(model.model.norm), 1).eval()
    tiny_models.randomize(head, seed=1)
    return head


def convert_with_head(hexpert, folder, model, head):
    names = QWEN_NAMES if model.config.model_type.startswith("qwen") else DEEPSEEK_NAMES
    tensors = load_file(folder / "model.safetensors")
    for name, values in head.state_dict().items():
        part, dot, rest = name.partition(".")
        tensors[names[part + dot] + rest] = values.contiguous()
    save_file(tensors, folder / "model.safetensors")
    hexpert("convert", folder, folder / "model.gguf", "--quant", "f32")
    return folder / "model.gguf"


def head_logits(hexpert, model, head, ids, chunk):
    """[steps, DRAFTS, vocabulary]"""
    driver = hexpert.path.parent / "head_driver"
    command = [driver, model, head, tiny_models.DEVICE, str(chunk), str(DRAFTS)]
    result = subprocess.run(command, input=np.int32(ids).tobytes(), capture_output=True)
    assert result.returncode == 0, result.stderr
    return np.frombuffer(result.stdout, np.float32).reshape(-1, DRAFTS, tiny_models.VOCABULARY)


def result_and_state(module, *arguments, **options):
    """With several residual streams, the state that a head takes is their last mixer's input."""
    mixer, inputs = getattr(module, "hyper_connection_mixer", torch.nn.Identity()), []
    with mixer.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        result = module(*arguments, **options)
    result = getattr(result, "last_hidden_state", result)
    return result, inputs[0] if inputs else result


def causal_mask(model, count):
    if hasattr(model.config, "indexer_budget"):
        return torch.arange(count + 1)[None]  # an indexer counts the tokens before each
    return torch.full((count, count), -torch.inf).triu(1)[None, None]


@torch.no_grad()
def expected_of_block(model, head, ids):
    """The first token has no state before it, and meets zeros."""
    tokens = torch.tensor([ids])
    _, states = result_and_state(model.model, tokens[:, :-1], use_cache=False)
    states = torch.cat([torch.zeros_like(states[:, :1]), states], dim=1)
    rows = []
    for _ in range(DRAFTS):
        positions = torch.arange(tokens.shape[1])[None]
        axes = positions.expand(3, -1, -1) if "qwen" in model.config.model_type else positions
        mask = causal_mask(model, tokens.shape[1])
        embeddings = model.model.embed_tokens(tokens)
        rotation = model.model.rotary_emb(embeddings, axes)
        result, state = result_and_state(head, embeddings, states, rotation, mask, positions, None)
        rows.append(model.lm_head(result)[0, -1])
        tokens = torch.cat([tokens, rows[-1].argmax()[None, None]], dim=1)
        states = torch.cat([states, state[:, -1:]], dim=1)
    return torch.stack(rows).numpy()


def assert_matches(hexpert, paths, ids, expected):
    """Drafts that were made earlier must leave no trace."""
    for chunk in (len(ids), 17, 1):
        actual = head_logits(hexpert, *paths, ids, chunk)[-1]
        assert tiny_models.row_errors(actual, expected).max() < 1e-3, chunk


def cut_to_head(source, target, block):
    """A side file, as llama.cpp's converter writes one."""
    names = gguf_edit.float_tensors(source)
    trunk = [name for name in names if re.match(rf"blk\.(?!{block}\.)", name)]
    return gguf_edit.rewrite(source, target, tensors=dict.fromkeys(trunk))


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "qwen4exp", "deepseek-v3", "glm4moe"])
def test_a_block_matches_transformers(hexpert, tmp_path, name):
    model = tiny_models.build(name, tmp_path)
    head = make_head(model)
    path = convert_with_head(hexpert, tmp_path, model, head)
    ids = tiny_models.clear_cut_ids(model, LENGTH)
    expected = expected_of_block(model, head, ids)
    assert_matches(hexpert, (path, path), ids, expected)
    side = cut_to_head(path, tmp_path / "side.gguf", model.config.num_hidden_layers)
    assert_matches(hexpert, (path, side), ids, expected)


def test_files_with_heads_as_people_have_them(hexpert, tmp_path):
    model = tiny_models.build("qwen35", tmp_path / "source")
    whole = convert_with_head(hexpert, tmp_path / "source", model, make_head(model))

    def complete(path, *options, status=0):
        arguments = ["-p", "a", "-n", 9, "--exact", "--device", tiny_models.DEVICE, *options]
        return hexpert("complete", path, *arguments, status=status)

    mtp = ["--draft", "mtp", "--draft-tokens", 1]
    text = complete(whole, *mtp).stdout
    broken = {"blk.3.nextn.enorm.weight": None}
    bare = gguf_edit.rewrite(whole, tmp_path / "model.gguf", tensors=broken)
    assert complete(bare).stdout == text
    assert "blk.3.nextn.enorm.weight is missing" in complete(bare, *mtp, status=1).stderr

    side = cut_to_head(whole, tmp_path / "mtp-model.gguf", 3)
    assert "drafts: " in complete(bare, *mtp).stderr
    assert complete(bare, "--draft", side).stdout == text
    assert "holds only a head" in complete(side, status=1).stderr

    gguf_edit.rewrite(whole, side, {"qwen35.rope.dimension_count": 8})
    assert "is the head of another model" in complete(bare, *mtp, status=1).stderr
    assert "the MTP file beside the model is left out" in complete(bare).stderr


def build_assistant(model, folder):
    narrower = {"hidden_size": 128, "intermediate_size": 256, "final_logit_softcapping": None}
    absent = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    plain = {"enable_moe_block": False, "use_double_wide_mlp": False, "num_kv_shared_layers": 0}
    text = copy.deepcopy({**tiny_models.COMMON, **model, **narrower, **absent, **plain})
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=256)
    assistant = transformers.Gemma4AssistantForCausalLM(config).eval()
    tiny_models.randomize(assistant, seed=2)
    assistant.save_pretrained(folder)
    tiny_models.make_tokenizer().save_pretrained(folder)
    return assistant


@torch.no_grad()
def expected_of_assistant(model, assistant, ids):
    trunk = model.model(torch.tensor([ids[:-1]]), use_cache=False, return_shared_kv_states=True)
    cached = dict(trunk.shared_kv_states)
    window = model.config.sliding_window
    cached["sliding_attention"] = [x[:, :, -window:] for x in cached["sliding_attention"]]
    state, token = trunk.last_hidden_state[:, -1:], torch.tensor([ids[-1:]])
    rows = []
    for _ in range(DRAFTS):
        result = assistant(
            inputs_embeds=torch.cat([model.model.embed_tokens(token), state], dim=-1),
            position_ids=torch.tensor([[len(ids) - 1]]),
            shared_kv_states=cached,
        )
        state, token = result.last_hidden_state, result.logits.argmax(dim=-1)
        rows.append(result.logits[0, 0])
    return torch.stack(rows).numpy()


@pytest.mark.parametrize("name", ["gemma4", "gemma4-moe"])
def test_an_assistant_matches_transformers(hexpert, tmp_path, name):
    model = tiny_models.build(name, tmp_path / "model")
    assistant = build_assistant(tiny_models.MODELS[name][1], tmp_path / "assistant")
    paths = tmp_path / "model.gguf", tmp_path / "mtp-model.gguf"
    hexpert("convert", tmp_path / "model", paths[0], "--quant", "f32")
    hexpert("convert", tmp_path / "assistant", paths[1], "--quant", "f32")
    ids = tiny_models.clear_cut_ids(model, LENGTH)
    expected = expected_of_assistant(model, assistant, ids)
    assert_matches(hexpert, paths, ids, expected)
    centroids = {
        "masked_embd_centroids.weight": np.ones((4, 128), np.float32),
        "masked_embd_ordering": np.arange(tiny_models.VOCABULARY, dtype=np.int32),
    }
    older = gguf_edit.rewrite(paths[1], tmp_path / "older.gguf", tensors=centroids)
    assert_matches(hexpert, (paths[0], older), ids, expected)


@torch.no_grad()
def test_a_head_that_is_right_by_construction_is_accepted(hexpert, tmp_path):
    """No block adds anything, so the logits follow from the last token's embedding alone. The head
    takes half of that from the token, and the other half, which a table gives, from the state
    before it: so both inputs must be the right ones, also after a round that has missed."""
    model = tiny_models.build("qwen35", tmp_path, tie_word_embeddings=False)
    head = make_head(model)
    for name, values in [*model.named_parameters(), *head.named_parameters()]:
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight", "norm.weight")):
            values.zero_()
    cycle = torch.arange(2, 130)
    following = cycle.roll(-1)
    unit = torch.eye(128)
    model.model.embed_tokens.weight[cycle] = torch.cat([unit, unit], dim=1)
    model.lm_head.weight.zero_()
    model.lm_head.weight[following] = torch.cat([unit, unit], dim=1)
    head.eh_proj.weight.zero_()
    head.eh_proj.weight[:128, :128] = unit
    head.eh_proj.weight[128:, 384:] = unit.roll(1, dims=0)
    model.model.embed_tokens.weight[: cycle[0]] = model.model.embed_tokens.weight[cycle[0]]
    model.save_pretrained(tmp_path)
    path = convert_with_head(hexpert, tmp_path, model, head)

    def complete(*options):
        arguments = ["-p", "a", "-n", 101, "--temp", 1.6, "--top-p", 1, "--exact", *options]
        return hexpert("complete", path, *arguments, "--device", tiny_models.DEVICE)

    drafted = complete("--draft", "mtp", "--draft-tokens", 3)
    accepted, all_drafts = map(int, re.search(r"drafts: (\d+) of (\d+)", drafted.stderr).groups())
    assert all_drafts >= 75
    assert accepted >= 0.95 * all_drafts
    assert drafted.stdout == complete("--draft", "none").stdout
