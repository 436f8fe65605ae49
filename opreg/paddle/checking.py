"""What can be told of a program before its first call: its wiring, its size, and its ops."""

from opreg.errors import ModelFileError
from opreg.paddle.ir import Block, Node, Program, names_in
from opreg.paddle.table import attributes_for, signature_of, table
from opreg.runtime.lowerings import MAX_DEPTH, MAX_NODES, refuse_order, refuse_unsupported


def check(program: Program) -> None:
    if not program.outputs or len(program.outputs) != len(program.main.outputs):
        raise ModelFileError("it fetches no outputs: it is truncated, or not saved for inference")
    names = [port.name for port in program.inputs.values()]
    if len(set(names)) < len(names):
        raise ModelFileError(f"two of its inputs have one name: {names}")
    nodes = _all_nodes(program.main, {*program.inputs, *program.parameters, *program.constants}, 0)
    unsupported = [(node.op, node.name) for node in nodes if not table.find(node.op)]
    refuse_unsupported(unsupported, "opreg.paddle.register_lowering")
    for node in nodes:
        _check_arguments(node)


def _all_nodes(block: Block, defined: set[str], depth: int) -> list[Node]:
    if depth > MAX_DEPTH:
        raise ModelFileError(f"its branches and loops are more than {MAX_DEPTH} deep")
    found = list(block.nodes)
    defined.update(block.inputs)
    for node in block.nodes:
        for name in names_in(node.inputs):
            if name not in defined:
                inputs_of = {y: [*names_in(x.inputs)] for x in found for y in names_in(x.outputs)}
                refuse_order(inputs_of, node.name, name)
        found += (each for inner in node.blocks for each in _all_nodes(inner, defined, depth + 1))
        defined.update(names_in(node.outputs))
        if len(found) > MAX_NODES:
            raise ModelFileError(f"it has more than {MAX_NODES:,} nodes")
    if missing := [name for name in block.outputs if name not in defined]:
        raise ModelFileError(f"nothing defines the output {missing[0]!r}")
    return found


def _check_arguments(node: Node) -> None:
    lowering = table.find(node.op)
    assert lowering
    attrs = attributes_for(lowering, node.attrs)
    try:
        signature_of(lowering).bind(None, *node.blocks, *node.inputs, **attrs)
    except TypeError as error:
        raise ModelFileError(f"{node.op}: {error} (in {node.name})") from None
