"""The structs of the public headers, under their names there. A test compares the layouts."""

import ctypes
from ctypes import (
    POINTER,
    c_bool,
    c_char_p,
    c_double,
    c_float,
    c_int32,
    c_int64,
    c_size_t,
    c_uint64,
)
from ctypes import c_void_p as pointer
from typing import Any

enum = ctypes.c_int


def _struct(name: str, *runs: tuple[Any, str]) -> type[ctypes.Structure]:
    """Each run is a type, and the names of the neighbouring fields that have it."""
    fields = [(field, kind) for kind, names in runs for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def _sized(name: str, *runs: tuple[Any, str]) -> type[ctypes.Structure]:
    return _struct(name, (c_size_t, "size"), *runs)


def sized(kind: type[ctypes.Structure], **fields: Any) -> Any:
    return kind(size=ctypes.sizeof(kind), **fields)


# ---- kernels.h ----

hx_queue_args = _sized(
    "hx_queue_args", (enum, "device"), (c_int32, "gpu_index threads"), (c_char_p, "tier")
)
hx_queue_info = _sized(
    "hx_queue_info",
    (enum, "device"),
    (c_int32, "threads"),
    (c_char_p, "name tier"),
    (c_uint64, "total_memory free_memory"),
    (c_char_p, "gpu_failure"),
)
hx_matrix = _struct("hx_matrix", (pointer, "data"), (enum, "type"), (c_int64, "row_stride"))
hx_tensor = _struct(
    "hx_tensor",
    (pointer, "data"),
    (enum, "type"),
    (c_int64, "batch_stride token_stride head_stride"),
)
hx_weights = _struct(
    "hx_weights",
    (pointer, "data"),
    (enum, "type"),
    (c_int64, "rows expert_stride"),
    (pointer, "bias"),
)
hx_norm = _struct("hx_norm", (pointer, "weight"), (c_float, "epsilon"))
hx_experts = _struct("hx_experts", (hx_weights, "gate up down"))
hx_random = _struct("hx_random", (c_uint64, "seed offset"), (pointer, "row_seeds row_offsets"))

hx_matmul_args = _sized(
    "hx_matmul_args",
    (hx_weights * 3, "weights"),
    (enum, "activation"),
    (c_int64, "columns experts tokens"),
    (hx_matrix, "input"),
    (c_bool, "input_per_slot"),
    (hx_norm, "input_norm"),
    (pointer, "expert_ids"),
    (c_int64, "top_k"),
    (pointer, "slot_weights"),
    (hx_matrix, "output"),
    (c_float, "output_scale"),
    (c_bool, "accumulate"),
    (pointer, "expert_map"),
    (c_int64, "local_experts"),
    (c_int64, "exact"),
    (pointer * 3, "weight_scales"),
)
hx_route_args = _sized(
    "hx_route_args",
    (pointer, "logits"),
    (c_int64, "tokens experts top_k"),
    (enum, "scoring"),
    (c_bool, "renormalize"),
    (c_float, "weight_scale"),
    (pointer, "expert_ids slot_weights expert_scales selection_bias"),
    (c_int64, "groups groups_used"),
    (c_bool, "groups_by_best_two"),
)
hx_moe_args = _sized(
    "hx_moe_args",
    (c_int64, "tokens width"),
    (hx_matrix, "input"),
    (hx_norm, "input_norm"),
    (hx_experts, "routed"),
    (c_int64, "experts top_k"),
    (enum, "activation"),
    (hx_weights, "router"),
    (pointer, "routing expert_ids slot_weights"),
    (hx_experts, "shared"),
    (hx_weights, "shared_gate"),
    (hx_matrix, "output"),
    (c_float, "output_scale"),
    (c_bool, "accumulate"),
    (pointer, "expert_map"),
    (c_int64, "local_experts"),
    (c_int64, "exact"),
    (pointer * 3, "routed_scales shared_scales"),
)
hx_slot_blocks_args = _sized(
    "hx_slot_blocks_args",
    (c_int64, "slots"),
    (pointer, "expert_ids"),
    (c_int64, "experts block_size capacity"),
    (pointer, "list block_experts length"),
)
hx_attention_args = _sized(
    "hx_attention_args",
    (hx_tensor, "q k v output"),
    (c_int64, "heads kv_heads key_size value_size sequences max_queries max_keys"),
    (pointer, "query_starts"),
    (c_int64, "total_queries"),
    (pointer, "key_counts page_table"),
    (c_int64, "pages_per_sequence page_size"),
    (c_bool, "causal"),
    (c_int64, "window"),
    (hx_tensor, "mask"),
    (c_float, "scale soft_cap"),
    (pointer, "alibi_slopes sinks log_sum_exp"),
    (c_int64, "exact"),
)
hx_attention_merge_args = _sized(
    "hx_attention_merge_args",
    (c_int64, "parts rows value_size"),
    (hx_matrix, "part_outputs"),
    (pointer, "part_log_sum_exp"),
    (hx_matrix, "output"),
    (pointer, "log_sum_exp"),
)
hx_rope_args = _sized(
    "hx_rope_args",
    (hx_tensor, "q k"),
    (c_int64, "batch tokens q_heads k_heads head_size rotary_dim"),
    (enum, "pairing"),
    (pointer, "positions"),
    (c_int64, "start_position"),
    (c_double, "base"),
    (enum, "scaling"),
    (c_double, "factor"),
    (c_int64, "original_context"),
    (c_double, "fast_turns slow_turns"),
    (pointer, "frequency_divisors"),
    (c_float, "magnitude"),
    (hx_norm, "q_norm k_norm"),
    (pointer, "cache_slots"),
    (c_int64, "page_size"),
    (hx_tensor, "k_cache v"),
    (c_int64, "value_size"),
    (hx_tensor, "v_cache"),
    (hx_norm, "v_norm"),
    (hx_tensor, "q_output"),
    (c_int64, "exact"),
    (c_double, "temperature_scale"),
    (c_int64, "hadamard"),
)
hx_sample_top_p_args = _sized(
    "hx_sample_top_p_args",
    (pointer, "probabilities"),
    (c_int64, "row_stride rows vocabulary"),
    (pointer, "top_p"),
    (hx_random, "random"),
    (pointer, "tokens"),
)
hx_sample_logits_args = _sized(
    "hx_sample_logits_args",
    (pointer, "logits"),
    (c_int64, "row_stride rows vocabulary"),
    (pointer, "temperature top_k top_p min_p history"),
    (c_int64, "history_length"),
    (pointer, "repetition_penalty presence_penalty frequency_penalty"),
    (hx_random, "random"),
    (pointer, "tokens"),
)
hx_gather_args = _sized(
    "hx_gather_args",
    (hx_weights, "table"),
    (c_int64, "columns"),
    (pointer, "row_ids"),
    (c_int64, "count"),
    (hx_matrix, "output"),
    (c_float, "scale"),
)

# ---- engine.h ----

hx_model_info = _sized(
    "hx_model_info",
    (c_char_p, "architecture"),
    (c_int64, "layers width heads kv_heads head_size hidden_width experts experts_used"),
    (c_int64, "vocabulary context parameters dense_bytes expert_bytes"),
    (c_int32, "bos_token"),
    (c_bool, "adds_bos"),
    (c_int64, "window"),
    (c_bool, "recurrent"),
    (c_int64, "has_head"),
)
hx_tokenize_args = _sized(
    "hx_tokenize_args", (c_char_p, "text"), (c_size_t, "length"), (c_bool, "no_bos parse_control")
)
hx_engine_args = _sized(
    "hx_engine_args",
    (pointer, "model queue"),
    (c_int64, "sequences context cache_tokens"),
    (enum, "cache_type"),
    (c_int64, "batch"),
    (c_bool, "no_graphs exact"),
    (enum, "experts"),
    (c_int64, "gpu_memory"),
    (pointer, "cpu_queue"),
    (c_int64, "stream_from draft_tokens ram"),
    (pointer, "earlier_queues"),
    (c_int64, "earlier_queue_count"),
)
hx_engine_info = _sized(
    "hx_engine_info",
    (c_int64, "sequences context cache_tokens"),
    (enum, "cache_type"),
    (c_int64, "batch weight_bytes cache_bytes buffer_bytes sequence_bytes"),
    (c_int64, "reserve_bytes spare_bytes"),
    (c_bool, "paged"),
    (c_int64, "ram_experts ram_bytes gpu_experts gpu_expert_bytes stream_from picks hits"),
    (c_int64, "draft_tokens disk_bytes stages cpu_layers"),
)
hx_logprob = _struct("hx_logprob", (c_int32, "token"), (c_float, "value"))
hx_prompt_info = _sized("hx_prompt_info", (pointer, "tokens"), (c_int64, "count"))

# ---- generate.h ----

hx_generator_args = _sized(
    "hx_generator_args",
    (pointer, "engine"),
    (c_int64, "parallel chunk for_server"),
    (enum, "draft"),
    (pointer, "draft_model"),
    (c_int64, "draft_tokens"),
)
hx_generator_info = _sized("hx_generator_info", (pointer, "engine"))
# A typed pointer keeps what it is given alive as long as the struct.
hx_request_args = _sized(
    "hx_request_args",
    (pointer, "prompt"),
    (POINTER(c_int32), "tokens"),
    (c_int64, "count max_tokens"),
    (c_bool, "no_reply ignore_end"),
    (POINTER(c_char_p), "stops"),
    (c_int64, "stop_count"),
    (pointer, "stop_tokens"),
    (c_int64, "stop_token_count min_tokens"),
    (POINTER(c_double), "temperature"),
    (POINTER(c_int64), "top_k"),
    (POINTER(c_double), "top_p min_p repetition_penalty"),
    (c_double, "presence_penalty frequency_penalty"),
    (POINTER(c_uint64), "seed"),
    (pointer, "biases"),
    (c_int64, "bias_count"),
    (c_bool, "logprobs"),
    (c_int64, "scored_tokens top_logprobs"),
    (c_bool, "embedding"),
    (c_int64, "read_ahead"),
    (c_char_p, "schema regex"),
    (POINTER(c_char_p), "choices"),
    (c_int64, "choice_count"),
    (POINTER(c_int64), "reasoning_budget"),
)
hx_event = _sized(
    "hx_event",
    (enum, "kind"),
    (c_int32, "token"),
    (pointer, "logprobs"),
    (enum, "piece finish"),
    (pointer, "text"),
    (c_size_t, "length"),
    (c_int64, "cached_tokens"),
    (pointer, "embedding"),
    (c_int64, "drafted_tokens accepted_tokens"),
)
