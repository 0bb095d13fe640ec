"""Routing, and the whole mixture-of-experts layer."""

from typing import Any, NamedTuple

from .. import _structs as c
from .._operator import operator
from .._plan import Plan, Result
from .._settings import choose, unless_none
from .._view import Array, ArrayT, Fields, View, float_named, optional, view
from ._matmul import ACTIVATIONS, Weights, scale_addresses, unpacked, weights_fields


class Routing(NamedTuple):
    """How a token's logits become its experts and their weights."""

    top_k: int
    scoring: str = "softmax"
    """Or "sigmoid"."""
    renormalize: bool = False
    """Makes a token's weights sum to 1."""
    scale: float = 1.0
    """Multiplies the weights last."""
    selection_bias: Array | None = None
    """float32 [experts], added to the scores for the choice but not for the weights."""
    groups: int = 1
    """Divides the experts into equal runs, of which a token draws on the best `groups_used`."""
    groups_used: int = 1
    groups_by_best_two: bool = False
    """Ranks groups by the sum of their best two scores, and not by the best."""


class Experts(NamedTuple):
    """An expert turns x into down(activation(gate(x)) * up(x))."""

    gate: Weights | Array
    up: Weights | Array
    down: Weights | Array


class Scales(NamedTuple):
    """What multiplies each expert's weights, as NVFP4 and F8_E4M3 need: float32 [experts]."""

    gate: Array | None = None
    up: Array | None = None
    down: Array | None = None


def _routing_fields(routing: Routing, experts: int) -> Fields:
    if not 1 <= routing.top_k <= experts:
        raise ValueError(f"routing.top_k is {routing.top_k}; it must be from 1 to {experts}")
    return {
        "top_k": routing.top_k,
        "scoring": choose("routing.scoring", routing.scoring, {"softmax": 0, "sigmoid": 1}),
        "renormalize": routing.renormalize,
        "weight_scale": unless_none("routing.scale", routing.scale),
        "selection_bias": optional(routing.selection_bias, "float32", (experts,)),
        "groups": routing.groups,
        "groups_used": routing.groups_used,
        "groups_by_best_two": routing.groups_by_best_two,
    }


def _unpacked_routing(routing: Routing) -> Routing:
    if not isinstance(routing, Routing):
        raise TypeError(f"routing is {type(routing).__name__}; it must be Routing(top_k, ...)")
    return routing


@operator("Tensor[]")
def _route(plan: Plan, logits: View, routing: Routing) -> None:
    tokens, experts = logits.expect(("tokens", "experts"))
    slots = (tokens, routing.top_k)
    ids, weights = plan.returns(Result(slots, "int32"), Result(slots, "float32"))
    plan.call(
        "hx_route",
        c.hx_route_args,
        logits=logits.packed("float32", logits.shape),
        tokens=tokens,
        experts=experts,
        expert_ids=ids.address,
        slot_weights=weights.address,
        **_routing_fields(routing, experts),
    )


def route(logits: ArrayT, routing: Routing) -> tuple[ArrayT, ArrayT]:
    """Gives expert ids and slot weights, both [tokens, top_k], for float32 [tokens, experts].

    The best expert comes first, and the lower id first among equals.
    """
    expert_ids, slot_weights = _route(logits, *_unpacked_routing(routing))
    return expert_ids, slot_weights


def _experts_fields(
    plan: Plan, parts: tuple[Weights, Weights, Weights], experts: tuple[int, ...], width: int
) -> Fields:
    gate = weights_fields(plan, parts[0], experts, "hidden", width)
    up = weights_fields(plan, parts[1], experts, gate["rows"], width)
    down = weights_fields(plan, parts[2], experts, width, gate["rows"])
    return {"gate": gate, "up": up, "down": down}


def _layer_fields(
    plan: Plan,
    x: View,
    experts: tuple[Weights, Weights, Weights],
    activation: str,
    expert_map: View | None,
) -> Fields:
    tokens, width = x.expect(("tokens", "width"))
    (output,) = plan.returns(Result(x.shape, float_named("x", x.dtype)))
    held = view(experts[0].data).expect(("experts", "hidden", "width"))[0]
    return {
        "tokens": tokens,
        "width": width,
        "input": x.matrix(),
        "routed": _experts_fields(plan, experts, (held,), width),
        "experts": expert_map.expect(("all experts",))[0] if expert_map else held,
        "activation": choose("activation", activation, ACTIVATIONS),
        "output": output.matrix(),
        "expert_map": optional(expert_map, "int32", ("all experts",)),
        "local_experts": expert_map and held,
    }


def _slots_fields(expert_ids: View, slot_weights: View, tokens: int) -> Fields:
    return {
        "expert_ids": expert_ids.packed("int32", (tokens, "top_k")),
        "slot_weights": slot_weights.packed("float32", expert_ids.shape),
        "top_k": expert_ids.shape[1],
    }


@operator()
def _routed_experts(
    plan: Plan,
    x: View,
    gate: Weights,
    up: Weights,
    down: Weights,
    activation: str,
    expert_map: View | None,
    expert_ids: View,
    slot_weights: View,
) -> None:
    """The commonest form of the layer has an operator of its own, since a call's cost grows with
    the parameters, even with those that are None."""
    fields = _layer_fields(plan, x, (gate, up, down), activation, expert_map)
    fields |= _slots_fields(expert_ids, slot_weights, x.shape[0])
    plan.call("hx_moe", c.hx_moe_args, **fields)


@operator()
def _moe(
    plan: Plan,
    x: View,
    gate: Weights,
    up: Weights,
    down: Weights,
    activation: str,
    expert_map: View | None,
    expert_ids: View | None,
    slot_weights: View | None,
    router: Weights | None,
    routing: Routing | None,
    shared_gate: Weights | None,
    shared_up: Weights | None,
    shared_down: Weights | None,
    shared_router: Weights | None,
    scales: Scales,
    shared_scales: Scales,
) -> None:
    fields = _layer_fields(plan, x, (gate, up, down), activation, expert_map)
    (tokens, width), experts = x.shape, fields["experts"]
    fields["routed_scales"] = scale_addresses(scales, view(gate.data).shape[:1])
    fields["shared_scales"] = scale_addresses(shared_scales, ())
    if router and routing and not expert_ids and not slot_weights:
        fields["router"] = weights_fields(plan, router, (), experts, width)
        fields["routing"] = plan.struct(c.hx_route_args, **_routing_fields(routing, experts))
        fields["top_k"] = routing.top_k
        fields["expert_ids"] = plan.scratch(4 * tokens * routing.top_k)
        fields["slot_weights"] = plan.scratch(4 * tokens * routing.top_k)
    elif expert_ids and slot_weights and not router and not routing:
        fields |= _slots_fields(expert_ids, slot_weights, tokens)
    else:
        raise ValueError("give either expert_ids and slot_weights, or router and routing")
    if shared_gate and shared_up and shared_down:
        fields["shared"] = _experts_fields(plan, (shared_gate, shared_up, shared_down), (), width)
        fields["shared_gate"] = shared_router and weights_fields(plan, shared_router, (), 1, width)
    elif shared_gate or shared_up or shared_down or shared_router:
        raise ValueError("shared needs its gate, up and down, and shared_router needs shared")
    elif any(shared_scales):
        raise ValueError("shared_scales needs shared")
    plan.call("hx_moe", c.hx_moe_args, **fields)


def _unpacked_scales(scales: Scales | None, name: str) -> Scales:
    if not isinstance(scales, Scales | None):
        raise TypeError(f"{name} is {type(scales).__name__}; it must be Scales(gate, up, down)")
    return Scales() if scales is None else scales


def _unpacked_experts(experts: Experts, name: str) -> tuple[Any, ...]:
    if not isinstance(experts, Experts):
        raise TypeError(f"{name} is {type(experts).__name__}; it must be Experts(gate, up, down)")
    gate, up, down = experts
    return (*unpacked(gate), *unpacked(up), *unpacked(down))


def moe(
    x: ArrayT,
    experts: Experts,
    expert_ids: Array | None = None,
    slot_weights: Array | None = None,
    *,
    router: Weights | Array | None = None,
    routing: Routing | None = None,
    activation: str = "silu",
    shared: Experts | None = None,
    shared_router: Weights | Array | None = None,
    expert_map: Array | None = None,
    scales: Scales | None = None,
    shared_scales: Scales | None = None,
) -> ArrayT:
    """A whole layer: the weighted sum of each token's experts, in the shape and type of `x`.

    Args:
        x: [tokens, width].
        experts: Gate and up are [experts, hidden, width], and down is [experts, width, hidden].
        expert_ids: [tokens, top_k]. An id that names no expert adds nothing.
        slot_weights: float32 [tokens, top_k].
        router: [experts, width]. With `routing`, it takes the place of the two above.
        routing: What follows the router.
        activation: As in `matmul`.
        shared: One more expert, of any hidden width, that every token goes through.
        shared_router: [1, width]. The sigmoid of its result weights the shared expert.
        expert_map: [all experts], when `experts` holds only some: each one's index there, or -1.
            The ids and the router then count all experts, and the others add nothing.
        scales: Of `experts`.
        shared_scales: Of `shared`, each [1].
    """
    layer = (x, *_unpacked_experts(experts, "experts"), activation, expert_map)
    result: ArrayT
    is_routed_alone = (
        router is None and routing is None and shared is None and shared_router is None
    )
    if is_routed_alone and scales is None and shared_scales is None:
        result = _routed_experts(*layer, expert_ids, slot_weights)
    else:
        result = _moe(
            *layer,
            expert_ids,
            slot_weights,
            *unpacked(router),
            *((None,) * 8 if routing is None else _unpacked_routing(routing)),
            *((None,) * 9 if shared is None else _unpacked_experts(shared, "shared")),
            *unpacked(shared_router),
            *_unpacked_scales(scales, "scales"),
            *_unpacked_scales(shared_scales, "shared_scales"),
        )
    return result
