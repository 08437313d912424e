"""Triton kernels for a stack's convolution, with its bias, max-pooling and ReLU.

Each is a matrix product that reads the images' patches where they lie. A program makes `tall` ×
`wide` values of it, and sums `deep` terms at a time. Channels come last in every array, and `shape`
is a `fused_convolution.Shape`. A cell is one pixel of the result, which is the largest of four if
there is pooling. Its winner says which, and so where its gradient goes.

Tensor cores don't multiply float32, so each factor is split in two bfloat16 halves, which keep 16
of its 24 bits. Sums are in float32, and in a fixed order.
"""

import triton
import triton.language as tl

_NOBODY = tl.constexpr(4)  # the winner where ReLU lets no gradient through


@triton.jit
def _block(axis: tl.constexpr, size: tl.constexpr) -> tl.tensor:
    return tl.program_id(axis) * size + tl.arange(0, size)


@triton.jit
def _located(numbers: tl.tensor, rows: tl.constexpr, columns: tl.constexpr) -> tl.tuple:
    return numbers // (rows * columns), numbers // columns % rows, numbers % columns


@triton.jit
def _tile(rows: tl.tensor, height: tl.tensor, columns: tl.tensor, width: tl.constexpr) -> tl.tuple:
    """Their places in a matrix, and whether they lie within it."""
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    return rows[:, None] * width + columns[None, :], inside


@triton.jit
def _halved(values: tl.tensor) -> tl.tuple:
    high = values.to(tl.bfloat16)
    return high, (values - high.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _load_halves(
    source: tl.tensor, size: tl.tensor, places: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    """From this program's member of [members, size], or of the [2, members, size] of `halve`."""
    own = source + tl.program_id(2).to(tl.int64) * size
    if source.dtype.element_ty == tl.float32:
        high, low = _halved(tl.load(own + places, inside, 0.0))
    else:
        high = tl.load(own + places, inside, 0.0)
        low = tl.load(own + tl.num_programs(2).to(tl.int64) * size + places, inside, 0.0)
    return high, low


@triton.jit
def _add_product(
    total: tl.tensor, a: tl.tensor, a_low: tl.tensor, b: tl.tensor, b_low: tl.tensor
) -> tl.tensor:
    return tl.dot(a, b, tl.dot(a, b_low, tl.dot(a_low, b, total)))


@triton.jit
def _patches(
    images: tl.tensor,
    batch: tl.tensor,
    cells: tl.tensor,
    corner: tl.tensor,
    taps: tl.tensor,
    shape: tl.constexpr,
) -> tl.tuple:
    """[cells, taps] in halves, under one corner of each pooling window."""
    image, y, x = _located(cells, shape.rows, shape.columns)
    y = (y * shape.window + corner // 2) * shape.stride_y - shape.pad_y
    x = (x * shape.window + corner % 2) * shape.stride_x - shape.pad_x
    down, across, channel = _located(taps, shape.filter_width, shape.inputs)
    down, across = down * shape.dilation_y, across * shape.dilation_x
    inside = (image < batch)[:, None] & (taps < shape.taps)[None, :]
    if shape.pad_y + shape.pad_x > 0:
        ys, xs = y[:, None] + down[None, :], x[:, None] + across[None, :]
        inside &= (ys >= 0) & (ys < shape.height) & (xs >= 0) & (xs < shape.width)
    starts = ((image * shape.height + y) * shape.width + x) * shape.inputs
    steps = (down * shape.width + across) * shape.inputs + channel
    size = batch * (shape.height * shape.width * shape.inputs)
    return _load_halves(images, size, starts[:, None] + steps[None, :], inside)


@triton.jit
def _filters(
    filters: tl.tensor, rows: tl.tensor, height: tl.constexpr, taps: tl.tensor, width: tl.constexpr
) -> tl.tuple:
    """[taps, rows] in halves."""
    high, low = _load_halves(filters, height * width, *_tile(rows, height, taps, width))
    return tl.trans(high), tl.trans(low)


@triton.jit
def halve(source: tl.tensor, results: tl.tensor, count: tl.tensor, size: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * size + tl.arange(0, size)
    high, low = _halved(tl.load(source + places, places < count))
    tl.store(results + places, high, places < count)
    tl.store(results + count + places, low, places < count)


@triton.jit(do_not_specialize=["batch"])
def forward(
    images: tl.tensor,
    filters: tl.tensor,
    bias: tl.tensor,
    results: tl.tensor,
    winners: tl.tensor,
    batch: tl.tensor,
    shape: tl.constexpr,
    rectified: tl.constexpr,
    tall: tl.constexpr,
    wide: tl.constexpr,
    deep: tl.constexpr,
) -> None:
    """A member's `filters` are [outputs, taps]."""
    cells, outputs, member = _block(0, tall), _block(1, wide), tl.program_id(2).to(tl.int64)
    best = tl.full((tall, wide), -float("inf"), tl.float32)
    winner = tl.zeros((tall, wide), tl.int8)
    for corner in range(shape.window * shape.window):
        total = tl.zeros((tall, wide), tl.float32)
        for first in range(0, shape.taps, deep):
            taps = first + tl.arange(0, deep)
            patches = _patches(images, batch, cells, corner, taps, shape)
            weights = _filters(filters, outputs, shape.outputs, taps, shape.taps)
            total = _add_product(total, *patches, *weights)
        wins = (total > best) | (total != total)  # NaN must show
        best, winner = tl.where(wins, total, best), tl.where(wins, corner, winner).to(tl.int8)
    best += tl.load(bias + member * shape.outputs + outputs, outputs < shape.outputs)[None, :]
    if rectified:
        winner = tl.where(best <= 0, _NOBODY, winner).to(tl.int8)
        best = tl.where(best <= 0, 0.0, best)
    count = batch * shape.rows * shape.columns
    places, inside = _tile(cells, count, outputs, shape.outputs)
    tl.store(results + member * count * shape.outputs + places, best, inside)
    tl.store(winners + member * count * shape.outputs + places, winner, inside)


@triton.jit(do_not_specialize=["batch"])
def by_images(
    gradient: tl.tensor,
    winners: tl.tensor,
    filters: tl.tensor,
    results: tl.tensor,
    batch: tl.tensor,
    shape: tl.constexpr,
    tall: tl.constexpr,
    wide: tl.constexpr,
    deep: tl.constexpr,
) -> None:
    """A member's `filters` are [inputs, taps], and these taps run over the outputs."""
    pixels, inputs, member = _block(0, tall), _block(1, wide), tl.program_id(2).to(tl.int64)
    length: tl.constexpr = shape.taps // shape.inputs * shape.outputs
    gradient += member * batch * shape.rows * shape.columns * shape.outputs
    winners += member * batch * shape.rows * shape.columns * shape.outputs
    image, y, x = _located(pixels, shape.height, shape.width)
    total = tl.zeros((tall, wide), tl.float32)
    for first in range(0, length, deep):
        taps = first + tl.arange(0, deep)
        down, across, output = _located(taps, shape.filter_width, shape.outputs)
        ys = (y + shape.pad_y)[:, None] - (down * shape.dilation_y)[None, :]
        xs = (x + shape.pad_x)[:, None] - (across * shape.dilation_x)[None, :]
        used = (image < batch)[:, None] & (taps < length)[None, :] & (ys >= 0) & (xs >= 0)
        used &= (ys % shape.stride_y == 0) & (xs % shape.stride_x == 0)
        ys, xs = ys // shape.stride_y, xs // shape.stride_x
        used &= (ys < shape.rows * shape.window) & (xs < shape.columns * shape.window)
        cells = (image[:, None] * shape.rows + ys // shape.window) * shape.columns
        places = (cells + xs // shape.window) * shape.outputs + output[None, :]
        won = tl.load(winners + places, used, 0) == ys % shape.window * 2 + xs % shape.window
        values = _halved(tl.where(won, tl.load(gradient + places, used, 0.0), 0.0))
        total = _add_product(total, *values, *_filters(filters, inputs, shape.inputs, taps, length))
    count = batch * shape.height * shape.width
    places, inside = _tile(pixels, count, inputs, shape.inputs)
    tl.store(results + member * count * shape.inputs + places, total, inside)


@triton.jit(do_not_specialize=["batch", "parts"])
def by_weights(
    gradient: tl.tensor,
    winners: tl.tensor,
    images: tl.tensor,
    filter_sums: tl.tensor,
    bias_sums: tl.tensor,
    batch: tl.tensor,
    parts: tl.tensor,
    shape: tl.constexpr,
    span: tl.constexpr,
    tall: tl.constexpr,
    wide: tl.constexpr,
    deep: tl.constexpr,
) -> None:
    """The sums over each `span` of cells: [members, parts, outputs, taps], and for the bias."""
    blocks: tl.constexpr = (shape.taps + wide - 1) // wide
    part, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    taps, outputs = block * wide + tl.arange(0, wide), _block(1, tall)
    member, count = tl.program_id(2).to(tl.int64), batch * shape.rows * shape.columns
    gradient += member * count * shape.outputs
    winners += member * count * shape.outputs
    total, by_bias = tl.zeros((tall, wide), tl.float32), tl.zeros((deep, tall), tl.float32)
    for first in range(part * span, tl.minimum(count, (part + 1) * span), deep):
        cells = first + tl.arange(0, deep)
        places, inside = _tile(cells, count, outputs, shape.outputs)
        values = tl.load(gradient + places, inside, 0.0)
        winner = tl.load(winners + places, inside, 0)
        by_bias += tl.where(winner == _NOBODY, 0.0, values)
        high, low = _halved(tl.trans(values))
        for corner in tl.static_range(shape.window * shape.window):
            won, zero = tl.trans(winner) == corner, tl.zeros_like(high)
            patches = _patches(images, batch, cells, corner, taps, shape)
            total = _add_product(
                total, tl.where(won, high, zero), tl.where(won, low, zero), *patches
            )
    before = (member * parts + part) * shape.outputs
    places, inside = _tile(outputs, shape.outputs, taps, shape.taps)
    tl.store(filter_sums + before * shape.taps + places, total, inside)
    if block == 0:
        tl.store(bias_sums + before + outputs, tl.sum(by_bias, 0), outputs < shape.outputs)
