"""Traces a model to an ONNX graph with a dynamic batch size, height and width.

Tracing with symbolic sizes is slow, and a prediction runs the matcher up to six times. So the matcher is traced
once, as an ONNX function, and the rest of the model is traced around calls of that function.
"""

import logging
import warnings
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from raystereo.model.matching import Peak
from raystereo.model.model import Model
from raystereo.model.network import MATCH_STRIDES, Match, StereoNet, normalize_and_pad
from raystereo.model.pair import Pair
from raystereo.scene import SIZE_MULTIPLE

INPUT_NAMES = ("left", "right", "left_cross", "right_parallel")

_OUTPUT_NAMES = ("disparity", "see_through", "glass", "confidence")
_LEVEL_COUNT = 3  # of a cascade; the graph cannot depend on the image size
_FUNCTION_DOMAIN, _FUNCTION_NAME = "raystereo", "MatchLevel"


class ExportWrapper(nn.Module):
    """Calls `Model.compute_outputs` with a maximum disparity that is a fixed percentage of the input width."""

    def __init__(self, model: Model, search_percent: int) -> None:
        super().__init__()
        self.net = model.net  # registers the network's parameters with this module
        self.model = model
        self.search_percent = search_percent

    def forward(self, *views: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model.compute_outputs(
            Pair(*views), views[0].shape[-1] * self.search_percent // 100, level_count=_LEVEL_COUNT
        )
        return tuple(output.clone() for output in outputs)


class _LevelWrapper(nn.Module):
    """`StereoNet.match_level` as a function of tensors. Only the length of `candidates` is used."""

    def __init__(self, net: StereoNet) -> None:
        super().__init__()
        self.level_net = net

    def forward(self, candidates: Tensor, prior: Tensor, *views: Tensor) -> tuple[Any, ...]:
        peak = Peak(prior[:, :1], prior[:, 1:]) if self.level_net.matcher.prior_encoder else None
        return self.level_net.match_level(Pair(*views), candidates.shape[0], peak)[:-2]


def _build_level_inputs(pair: Pair, candidate_count: int, prior: Peak | None) -> tuple[Tensor, ...]:
    prior_maps = torch.cat(prior, dim=1) if prior else pair.left[:, :2, ::2, ::2].contiguous()
    return pair.left.new_zeros(candidate_count), prior_maps, *(view for view in pair if view is not None)


def _call_level_function(width: int, pair: Pair, candidate_count: int, prior: Peak | None) -> Match:
    """Stand in for `StereoNet.match_level` of a network of `width`, with a node that calls the ONNX function."""
    batch_size, _, rows, columns = pair.left.shape
    channels_and_strides = list(zip((1, 1, 1, width, 2 * width), MATCH_STRIDES, strict=True))
    outputs: Any = torch.onnx.ops.symbolic_multi_out(
        f"{_FUNCTION_DOMAIN}::{_FUNCTION_NAME}",
        _build_level_inputs(pair, candidate_count, prior),
        dtypes=[torch.float32] * len(channels_and_strides),
        shapes=[(batch_size, count, rows // stride, columns // stride) for count, stride in channels_and_strides],
        version=1,
    )
    return Match(*outputs)


def _trace_module(module: nn.Module, inputs: Sequence[Tensor], dynamic_shapes: Any, **names: Any) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(module, tuple(inputs), dynamic_shapes=dynamic_shapes, verbose=False, **names)
    return program.model_proto


def _trace_level(net: StereoNet, views: Sequence[Tensor]) -> Any:
    batch_axis = {0: Dim("batch")} if len(views[0]) > 1 else {}
    rows, columns = Dim("row_blocks"), Dim("column_blocks")
    prior_axes, view_axes = (
        batch_axis | {2: size * rows, 3: size * columns} for size in (SIZE_MULTIPLE // 2, SIZE_MULTIPLE)
    )
    inputs = [tensor.contiguous() for tensor in _build_level_inputs(normalize_and_pad(Pair(*views)), 52, None)]
    dynamic_shapes = {0: 4 * Dim("candidate_blocks")}, prior_axes, (view_axes,) * len(views)
    return _trace_module(_LevelWrapper(net).eval(), inputs, dynamic_shapes)


def _inline_level(model: Any, level: Any) -> Any:
    """Replace each call in `model` by the nodes of `level`. All calls share one copy of the weights."""
    from onnx import compose, helper, inliner

    graph = compose.add_prefix_graph(level.graph, "matcher/")
    weight_names = [weight.name for weight in graph.initializer]
    model.graph.initializer.extend(graph.initializer)
    for node in model.graph.node:
        if node.domain == _FUNCTION_DOMAIN:
            node.input.extend(weight_names)
    inputs, outputs = ([value.name for value in values] for values in (graph.input, graph.output))
    model.functions.append(
        helper.make_function(
            _FUNCTION_DOMAIN, _FUNCTION_NAME, inputs + weight_names, outputs, graph.node, level.opset_import
        )
    )
    inlined = inliner.inline_local_functions(model)
    del inlined.opset_import[:]
    inlined.opset_import.extend(level.opset_import)
    return inlined


def trace_to_onnx(module: ExportWrapper, views: Sequence[Tensor]) -> Any:
    """Return an `onnx.ModelProto`. The batch size is dynamic if that of `views` is above 1."""
    dynamic_axes = dict.fromkeys((0, 2, 3) if len(views[0]) > 1 else (2, 3), Dim.DYNAMIC)
    trace_model = partial(
        _trace_module,
        inputs=views,
        dynamic_shapes=((dynamic_axes,) * len(views),),
        input_names=INPUT_NAMES[: len(views)],
        output_names=_OUTPUT_NAMES,
    )
    if not isinstance(module.net, StereoNet):
        return trace_model(module)
    caller: Any = deepcopy(module)
    caller.net.match_level = partial(_call_level_function, module.model.card.settings.width)
    return _inline_level(trace_model(caller), _trace_level(module.net, views))
