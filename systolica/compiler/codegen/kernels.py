"""Emit the instructions of all kernels, one after another.

A call of the host splits the program into *steps*: the machine halts, the host computes, and the
machine starts again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from systolica.compiler.codegen.convolution import emit_convolution
from systolica.compiler.codegen.emitter import Emitter
from systolica.compiler.codegen.memories import Memories
from systolica.compiler.codegen.savings import layers_with
from systolica.compiler.codegen.vector import emit_vector
from systolica.compiler.ir.graph import Convolution, DeviceOperation, Graph, HostCall, Pool
from systolica.compiler.ir.kernel import Kernel
from systolica.compiler.schedule.order import Draft, Stream
from systolica.compiler.schedule.place import Placement
from systolica.compiler.schedule.task_plan import TaskPlanner
from systolica.errors import Error
from systolica.isa import instructions as isa
from systolica.isa.config import Config, ceil_div
from systolica.isa.program import Layer
from systolica.progress import Progress

MAX_INSTRUCTIONS = 2**22
"""More would take gigabytes to schedule. ResNet-50 on the default config has some ten thousands."""
STREAMS: dict[type, Stream] = {Convolution: Stream.ARRAY, Pool: Stream.POOLS}


@dataclass(frozen=True)
class ObjectCode:
    """A program before linking: its instructions have no waits, and its tensors no addresses."""

    steps: list[list[Draft] | HostCall]
    memories: Memories
    layers: list[Layer]


def emit_kernels(
    kernels: Sequence[Kernel], placement: Placement, graph: Graph, config: Config, report: Progress
) -> ObjectCode:
    """Instructions that compute ``kernels`` if they are run one at a time."""
    out = Emitter(config, placement)
    planner = TaskPlanner(sum(layer.macs for layer in graph.layers) // config.peak_macs)

    def emit_step(indices: list[int]) -> list[Draft]:
        heads = [kernels[index].device_head for index in indices]
        tagged = _tagged(heads, config)
        for position, (index, head) in enumerate(zip(indices, heads, strict=True)):
            report(index / len(kernels))
            with graph.naming(head.layer):
                out.start_kernel(index, head.layer, STREAMS.get(type(head), Stream.LANES))
                if isinstance(head, Convolution):
                    following = heads[position + 1] if position + 1 < len(heads) else None
                    emit_convolution(out, planner, kernels[index], following)
                else:
                    emit_vector(out, head)
                _require_short(out.drafts)
            if position in tagged:
                out.emit(isa.DebugTag(tag=head.layer))
        return out.finish_step()

    def host_call(index: int) -> HostCall | None:
        head = kernels[index].head
        return head if isinstance(head, HostCall) else None

    steps: list[list[Draft] | HostCall] = []
    for call, indices in groupby(range(len(kernels)), host_call):
        steps.append(call or emit_step(list(indices)))
    return ObjectCode(steps, out.memories, layers_with(out.savings, graph))


def _tagged(heads: list[DeviceOperation], config: Config) -> set[int]:
    """The kernels after which a ``debug_tag`` records the cycle: wherever the layer changes.

    If the trace is too short for that, only the last kernel of each layer gets one. If it is too
    short for all layers, some get no tag and count towards the next.
    """
    layers = [head.layer for head in heads]
    changes = {at for at, layer in enumerate(layers) if layers[at + 1 : at + 2] != [layer]}
    if len(changes) <= config.trace_depth:
        return changes
    last_of_layer = {layer: position for position, layer in enumerate(layers)}
    ends = sorted(last_of_layer.values(), reverse=True)
    return set(ends[:: ceil_div(len(ends), config.trace_depth)])


def _require_short(drafts: list[Draft]) -> None:
    if len(drafts) > MAX_INSTRUCTIONS:
        raise Error(f"the program passes {MAX_INSTRUCTIONS:,} instructions: use a larger config")
