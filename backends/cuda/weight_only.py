"""A few rows of floats times weights in 8 or 4 bits. A team reads a column of them once."""

from typing import Any, NamedTuple

from opreg import Arg, Context, Declined, Key, Spec
from opreg.backends.cuda.epilogues import Ending, prepare_ending
from opreg.backends.cuda.integer_products import along_depth
from opreg.backends.cuda.language import (
    BLOCK,
    WARP,
    ZEROS,
    Divisor,
    Fixed,
    Formula,
    Pointer,
    across_block,
    add,
    divisor,
    fetch,
    fill,
    inline,
    like,
    quotient,
    registers,
    split,
    team_for,
    unrolled,
    vector_lanes,
)
from opreg.backends.cuda.launching import (
    BUSY_THREADS,
    Run,
    dtypes_of,
    kernel,
    narrowed,
    prepare,
    present,
)
from opreg.op import Expr, lower

MOST_ROWS = 32  # for more, it pays to store the floats and to multiply on tensor cores


class Lines(NamedTuple):
    rows: int
    depth: int
    columns: Divisor
    block: Divisor
    blocks: int  # in a column
    own_rows: Fixed  # of a team
    team: Fixed
    lanes: Fixed  # the bytes in one load
    values: Fixed  # that those hold
    bits: Fixed


@inline
def _weight_only(
    item: int,
    x: Pointer,
    weight: Pointer,
    scale: Pointer,
    zero_point: Pointer,
    ending: Ending,
    finish: Formula,
    lines: Lines,
) -> None:
    result, rank = divmod(item, lines.team)
    down, column = split(result, lines.columns)
    top, per_byte, spare = down * lines.own_rows, 8 // lines.bits, 8 - lines.bits
    codes, factors, inputs, totals = registers(weight), registers(x), registers(x), registers(x)
    fill(totals, lines.own_rows, 0)
    for k in range(rank * lines.values, lines.depth, lines.team * lines.values):
        fetch(codes, weight + (column * lines.depth + k) // per_byte, lines.lanes, True, ZEROS)
        term, zero = column * lines.blocks + quotient(k, lines.block), like(x, 0)
        if zero_point is not None:
            zero = like(x, zero_point[term])
        for at in unrolled(lines.values):
            on_top = like(weight, codes[at // per_byte] << spare - at % per_byte * lines.bits)
            factors[at] = like(x, like(weight, on_top >> spare)) - zero
        for own in unrolled(lines.own_rows):
            source, part = x + ((top + own) * lines.depth + k), like(x, 0)
            fetch(inputs, source, lines.values, top + own < lines.rows, ZEROS)
            for at in unrolled(lines.values):
                part += inputs[at] * factors[at]
            totals[own] += part * scale[term]
    across_block(add, totals, lines.own_rows, item, 1, lines.team)
    for own in unrolled(lines.own_rows):
        is_wanted = (rank == 0) & (top + own < lines.rows)
        finish(totals + own, (top + own) * lines.columns.value + column, is_wanted, ending)


def _arguments(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    return along_depth("weight" if name in ("scale", "zero_point") else name, spec, attrs, key)


@kernel("linear_weight_only", args=_arguments)
def by_column(ctx: Context, *inputs: Any, bits: int, block_size: int, epilogue: Expr) -> Run:
    x, weight, scale, zero_point, bias, operands = inputs
    (out,), depth, columns, per_byte = ctx.outputs, x.shape[-1], weight.shape[1], 8 // bits
    rows, block = out.size // columns, min(block_size, depth) or depth
    if rows > MOST_ROWS or depth % per_byte or block % per_byte:
        raise Declined(f"is for up to {MOST_ROWS} rows, and for blocks of whole bytes")
    lanes, own_rows = vector_lanes(1, depth // per_byte, block // per_byte), 1 if rows == 1 else 4
    results = -(-rows // own_rows) * columns
    team = team_for(min(depth // (lanes * per_byte), max(BUSY_THREADS // results, WARP)), BLOCK)
    sizes = rows, depth, divisor(columns), divisor(block), scale.size // columns
    lines = Lines(*sizes, *map(Fixed, (own_rows, team, lanes, lanes * per_byte, bits)))
    program = lower(epilogue, tuple(each.dtype for each in (x, *operands)))
    ending = prepare_ending(program, present([bias, operands]), out, 1, addends=bool(bias))
    arguments, count = (*dtypes_of(x, weight, scale, zero_point), *ending, lines), results * team
    config = narrowed(ctx, max(count, depth * columns))
    launch = prepare(ctx, _weight_only, count, *arguments, together=team, config=config)

    def run(ctx: Context, *inputs: Any) -> Any:
        launch(*inputs[:4], *present(inputs[4:]), out := ctx.output())
        return out

    return run
