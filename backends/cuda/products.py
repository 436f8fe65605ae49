"""Matrix products on a GPU's ordinary cores, and the choice among our kernels for them."""

from math import isqrt, prod
from typing import Any, NamedTuple

from opreg import Context, Spec
from opreg.backends.cuda import split_products, tensor_cores
from opreg.backends.cuda.epilogues import RELU, SUMS, Ending, Epilogue, prepare_epilogue
from opreg.backends.cuda.language import (
    BLOCK,
    WARP,
    ZEROS,
    Fixed,
    Formula,
    Pointer,
    across_block,
    add,
    divisor,
    fetch,
    inline,
    like,
    registers,
    shared,
    split,
    sync_block,
    team_for,
    unrolled,
    vector_lanes,
)
from opreg.backends.cuda.language.matrices import LANES, THREADS
from opreg.backends.cuda.launching import (
    BUSY_THREADS,
    Run,
    dtypes_of,
    narrowed,
    prefetching,
    prepare,
    present,
)
from opreg.backends.cuda.product_form import PROCESSORS, Product, Work, read_addends
from opreg.backends.cuda.striding import (
    Dimension,
    counters,
    offsets,
)

SIDE = isqrt(BLOCK)  # a block's threads form a square, and step this far along the depth at a time
OWN = 4  # each thread sums a square of this side
TILE = SIDE * OWN
PITCH = TILE + OWN  # of the rows in shared memory, padded against bank conflicts
STAGE = SIDE * PITCH
BOTH_STAGES = 2 * STAGE
FEWEST_TILED_COLUMNS = 8
LOADS = 4  # of each factor, that a thread of `_direct` has in flight
SMALL = 8192 * BLOCK  # multiplications
SHALLOW = 128  # a depth that is not worth splitting


@inline
def _tiled(
    item: int,
    x: Pointer,
    y: Pointer,
    bias: Pointer,
    residual: Pointer,
    ending: Ending,
    finish: Formula,
    work: Work,
    left: Formula,
) -> None:
    rest, across = split(item // BLOCK, work.across)
    batch, down = split(rest, work.down)
    x_start, y_start = offsets(batch, work.batches)
    product = work.product
    major, minor = item % BLOCK // SIDE, item % SIDE
    lefts = shared(x, BOTH_STAGES)
    rights = lefts + STAGE
    own_left, own_right, totals = registers(x), registers(x), registers(x)
    next_left, next_right = registers(x), registers(x)
    for own in unrolled(OWN * OWN):
        row, column = major * OWN + own // OWN, minor * OWN + own % OWN
        place = batch, down * TILE + row, across * TILE + column
        read_addends(totals + own, bias, residual, place, 1, product)
    # Each round loads the next slice of the depth while it multiplies the one before.
    for first in range(0, product.depth + SIDE, SIDE):
        k = first + minor
        for part in unrolled(OWN):
            row, column = down * TILE + part * SIDE + major, across * TILE + part * SIDE + major
            at, is_real = left(work.source, row, k)
            is_real &= (row < product.rows) & (k < product.depth)
            fetch(next_left + part, x + (x_start + at), 1, is_real, ZEROS)
            at = y_start + k * product.right_by_depth + column * product.right_by_column
            is_real = (column < product.columns) & (k < product.depth)
            fetch(next_right + part, y + at, 1, is_real, ZEROS)
        if first:
            for step in unrolled(SIDE):
                _read_own(own_left, lefts + (step * PITCH + major * OWN))
                _read_own(own_right, rights + (step * PITCH + minor * OWN))
                for own in unrolled(OWN * OWN):
                    totals[own] += own_left[own // OWN] * own_right[own % OWN]
        sync_block()
        for part in unrolled(OWN):
            lefts[minor * PITCH + part * SIDE + major] = next_left[part]
            rights[minor * PITCH + part * SIDE + major] = next_right[part]
        sync_block()
    for own in unrolled(OWN * OWN):
        row = down * TILE + major * OWN + own // OWN
        column = across * TILE + minor * OWN + own % OWN
        at = batch * product.out_by_batch + row * product.out_by_row + column
        finish(totals + own, at, (row < product.rows) & (column < product.columns), ending)


@inline
def _read_own(values: Pointer, stage: Pointer) -> None:
    for pair in unrolled(OWN // 2):  # two doubles are the most that one access moves
        fetch(values + 2 * pair, stage + 2 * pair, 2, True, ZEROS)


class Dots(NamedTuple):
    team: Fixed
    lanes: Fixed  # along the depth


@inline
def _direct(
    item: int,
    x: Pointer,
    y: Pointer,
    bias: Pointer,
    residual: Pointer,
    ending: Ending,
    finish: Formula,
    work: Work,
    left: Formula,
    dots: Dots,
) -> None:
    """A team for each result, for products too small or too narrow to fill tiles."""
    result, rank = divmod(item, dots.team)
    row, channel = split(result, work.down)
    batch, column = split(channel, work.across)
    x_start, y_start = offsets(batch, work.batches)
    product, lanes, hop = work.product, dots.lanes, dots.team * dots.lanes
    weights = y + (y_start + column * product.right_by_column)
    lefts, rights, total = registers(x), registers(x), registers(x)
    place = batch, row, column if rank == 0 else product.columns
    read_addends(total, bias, residual, place, 1, product)
    for first in range(rank * lanes, product.depth, LOADS * hop):
        for load in unrolled(LOADS):
            k = first + load * hop
            at, is_real = left(work.source, row, k)
            source, is_wanted = weights + k * product.right_by_depth, k < product.depth
            fetch(lefts + load * lanes, x + (x_start + at), lanes, is_real & is_wanted, ZEROS)
            fetch(rights + load * lanes, source, lanes, is_wanted, ZEROS)
        part = like(x, 0)  # two short sums lose less than one long one
        for lane in unrolled(LOADS * lanes):
            part += lefts[lane] * rights[lane]
        total[0] += part
    across_block(add, total, 1, item, 1, dots.team)
    finish(
        total, batch * product.out_by_batch + row * product.out_by_row + column, rank == 0, ending
    )


def _dots(x: Spec, product: Product, results: int) -> Dots:
    is_dense = product.right_by_depth == 1
    lanes = vector_lanes(x.dtype.itemsize, product.run if is_dense else 1)
    rounds = -(-product.depth // (lanes * LOADS))
    wanted = max(BUSY_THREADS // results, WARP if is_dense else 1)
    return Dots(Fixed(team_for(min(rounds, wanted), BLOCK)), lanes)


def _is_direct(ctx: Context, x: Spec, product: Product, batch: int) -> bool:
    """Whether sharing loads among results would gain nothing."""
    results = batch * product.rows * product.columns
    is_brief = results * product.depth <= SMALL and not tensor_cores.suits(ctx, x, product)
    return product.right_by_depth == 1 and (product.rows == 1 or is_brief)


def _is_split(ctx: Context, x: Spec, product: Product, batch: int) -> bool:
    is_few = product.rows <= 32 or batch * product.tiles(32, 32) <= PROCESSORS
    is_deep = product.depth > SHALLOW and product.run % LANES == 0
    return is_few and is_deep and tensor_cores.suits(ctx, x, product)


class Limits(NamedTuple):
    """The depths up to which our products are ahead of a library's."""

    usual: int
    narrow: int  # for up to `few_columns`, where memory stays the limit for longer
    few_columns: int
    awkward: int  # for odd sizes, or an epilogue that the library would need a second pass for
    split_loads: int  # for few results it is no depth, but all the elements that blocks load


def libraries_lead(
    ctx: Context, x: Spec, product: Product, batch: int, epilogue: Epilogue, limits: Limits
) -> str | None:
    """Why cuDNN or cuBLAS is the quicker, if so."""
    if _is_direct(ctx, x, product, batch):
        return None
    if not tensor_cores.suits(ctx, x, product):
        return "is for small products, and for 16-bit floats on tensor cores"
    deepest = limits.narrow if product.columns <= limits.few_columns else limits.usual
    if product.run % LANES or product.columns % LANES or epilogue.expression not in (SUMS, RELU):
        deepest = limits.awkward
    if _is_split(ctx, x, product, batch):
        tile, _ = split_products.tile_for(product, batch)
        lines = batch * product.tiles(tile.rows, tile.columns) * (tile.rows + tile.columns)
        deepest = max(deepest, limits.split_loads // lines)
    return f"is for a depth of up to {deepest} here" if product.depth > deepest else None


def prepare_product(
    ctx: Context,
    x: Spec,
    left: tuple[Any, Any],
    product: Product,
    batches: list[Dimension],
    epilogue: Epilogue,
) -> Run:
    """A `run` of the factors, the bias or None, and the epilogue's other arrays.

    `left` comes with its `source`.
    """
    batch, lanes, config = prod(each.size for each in batches), 1, None
    form: tuple[Any, ...]
    if product.columns < FEWEST_TILED_COLUMNS or _is_direct(ctx, x, product, batch):
        across, down = product.columns, batch * product.columns
        dots = _dots(x, product, product.rows * down)
        body, together, form = _direct, int(dots.team), (dots,)
        count = product.rows * down * together
    else:
        body, together, form = _tiled, BLOCK, ()
        if _is_split(ctx, x, product, batch):
            part, config = split_products.tile_for(product, batch)
            body, together, form = split_products.multiply_in_parts, THREADS, (part,)
        elif tensor_cores.suits(ctx, x, product):
            tile, config = tensor_cores.tile_for(ctx, product, batch)
            body, together, form, lanes = tensor_cores.multiply, THREADS, (tile,), tile.lanes
        rows, columns = form[0][:2] if form else (TILE, TILE)
        across, down = -(-product.columns // columns), -(-product.rows // rows)
        count = batch * across * down * together
    ending = prepare_epilogue(epilogue._replace(bias=None, residual=None), lanes)
    work = Work(product, counters(batches), divisor(across), divisor(down), left[1])
    arguments = *dtypes_of(x, x, epilogue.bias, epilogue.residual), *ending, work, left[0], *form
    config = prefetching(narrowed(ctx, max(count, epilogue.out.size), config), ctx.inputs[1].nbytes)
    launch = prepare(ctx, body, count, *arguments, together=together, config=config)
    absent = () if epilogue.residual else (None,)

    def run(ctx: Context, x: Any, y: Any, bias: Any = None, *others: Any, out: Any = None) -> Any:
        out = ctx.output() if out is None else out
        launch(x, y, bias, *absent, *present(others), out)
        return out

    return run
