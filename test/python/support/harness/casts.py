"""Block-scaled casts: programs made of them, and their arithmetic in NumPy."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from harness.tensors import BF16, E2M1, E4M3, E5M2, E8M0

F16, F32 = np.dtype(np.float16), np.dtype(np.float32)
ELEMENTS = {
    BF16: "bf16",
    F16: "f16",
    F32: "f32",
    E4M3: "f8E4M3FN",
    E5M2: "f8E5M2",
    E8M0: "f8E8M0FNU",
    E2M1: "f4E2M1FN",
}
SIGNS = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1], F32)
ONE = np.float32(1)


def largest_value(dtype):
    return np.float32(ml_dtypes.finfo(dtype).max)


@dataclass(frozen=True)
class Cast:
    codes: np.dtype
    scales: np.dtype
    length: int
    square: bool = False
    columnwise: bool = False
    swizzled: bool = False
    power_of_two: bool = False
    hadamard: bool = False
    # Of stochastic rounding.
    stream: int | None = None

    def but(self, **changes):
        return replace(self, **changes)

    def type(self, sizes, dims=""):
        """`sizes` is spelled as in a tensor's type, such as "?x64"."""
        block = [self.length if self.square else 1, self.length][:: -1 if self.columnwise else 1]
        return (
            f"!te.quantized<tensor<{sizes}x{ELEMENTS[self.codes]}{dims}>, "
            f"{'columnwise' if self.columnwise else 'rowwise'}, "
            f"{block[0]}x{block[1]}x{ELEMENTS[self.scales]}{', swizzled' * self.swizzled}>"
        )


BLOCK = Cast(E4M3, F32, 128, power_of_two=True)
MXFP8 = Cast(E4M3, E8M0, 32)
NVFP4 = Cast(E2M1, E4M3, 16)


def both_ways(**casts):
    return {
        f"{name}_{side}": cast.but(columnwise=side == "col")
        for name, cast in casts.items()
        for side in ("row", "col")
    }


def cast_program(x, casts, *, decode=False, bound=None):
    """Casts the matrix `x` in each way, into outputs of the casts' names or `NAME.decoded`.

    With a `bound`, the number of rows is given at run time.
    """
    sizes = f"{'?' if bound else x.shape[0]}x{x.shape[1]}"
    dims = f", #te.dims<rows: {bound}>" if bound else ""
    source, wide = (f"tensor<{sizes}x{element}{dims}>" for element in (ELEMENTS[x.dtype], "f32"))
    arguments, lines, results = [f'%x: {source} {{te.name = "x"}}'], [], {}
    if any(cast.stream is not None for cast in casts.values()):
        arguments.append('%seed: tensor<2xi64> {te.name = "seed"}')
    for name, cast in casts.items():
        operands, types = "%x", source
        attributes = [flag for flag in ("power_of_two", "hadamard") if getattr(cast, flag)]
        if cast.codes == E2M1:
            lines.append(
                f"%amax.{name} = te.amax %x {'{hadamard}' * cast.hadamard}"
                f" : ({source}) -> tensor<f32>"
            )
            operands, types = f"%x amax %amax.{name}", f"{source}, tensor<f32>"
        if cast.stream is not None:
            operands, types = f"{operands} seed %seed", f"{types}, tensor<2xi64>"
            attributes.append(f"stream = {cast.stream}")
        copy = results[name] = cast.type(sizes, dims)
        lines.append(
            f"%v.{name} = te.block_quantize {operands} {{{', '.join(attributes)}}}"
            f" : ({types}) -> {copy}"
        )
        if decode:
            lines.append(f"%v.{name}.decoded = te.dequantize %v.{name} : ({copy}) -> {wide}")
            results[f"{name}.decoded"] = wide
    ports = ", ".join(f'{type_} {{te.name = "{name}"}}' for name, type_ in results.items())
    lines.append(
        f"return {', '.join(f'%v.{name}' for name in results)} : {', '.join(results.values())}"
    )
    return "\n".join([f"func.func @forward({', '.join(arguments)}) -> ({ports}) {{", *lines, "}"])


def draw_bits(shape, seed, offset, stream):
    """The 16 bits that Philox4x32-10 gives each element of a matrix."""
    rows, columns = np.indices(shape, np.uint64)
    words = [
        columns // 8,
        rows,
        *(np.full_like(rows, half) for half in divmod(offset, 2**32)[::-1]),
    ]
    high, low = divmod((seed + stream * 0x9E3779B97F4A7C15) % 2**64, 2**32)
    for _ in range(10):
        (a, b), (c, d) = divmod(words[0] * 0xD2511F53, 2**32), divmod(words[2] * 0xCD9E8D57, 2**32)
        words = [c ^ words[1] ^ low, d, a ^ words[3] ^ high, b]
        low, high = (low + 0x9E3779B9) % 2**32, (high + 0xBB67AE85) % 2**32
    return np.choose((columns % 8 // 2).astype(int), words) >> (columns % 2 * 16) & 0xFFFF


def transform(x):
    """The Hadamard transform of whole runs of 16 rows, as one product."""
    order = np.arange(16)
    matrix = SIGNS * (-1.0) ** np.bitwise_count(order[:, None] & order) / 4
    whole = len(x) // 16 * 16
    mixed = matrix @ x[:whole].astype(np.float64).reshape(-1, 16, x.shape[1])
    return np.concatenate([mixed.reshape(whole, x.shape[1]).astype(F32).astype(x.dtype), x[whole:]])


def _block_amaxes(lines, cast):
    """The amax of each element's block."""
    height = cast.length if cast.square else 1
    padded = np.pad(np.abs(lines), [(0, -len(lines) % height), (0, -lines.shape[1] % cast.length)])
    amaxes = padded.reshape(len(padded) // height, height, -1, cast.length).max(axis=(1, 3))
    return amaxes.repeat(height, 0).repeat(cast.length, 1)[: len(lines), : lines.shape[1]]


def _round_stochastically(values, chance):
    def spacing(magnitude):
        return np.select([magnitude < 2, magnitude < 4], [0.5, 1], 2)

    raised = (np.abs(values) + chance / 256 * spacing(np.abs(values))).astype(F32)
    return np.copysign(np.floor(raised / spacing(raised)) * spacing(raised), values)


def round_trip(x, cast, *, amax=None, seed=(0, 0)):
    """What the finite matrix `x` decodes to in FP32. No scale may overflow or underflow."""
    x = transform(x) if cast.hadamard else x
    lines = (x.T if cast.columnwise else x).astype(F32)
    limit, amaxes = largest_value(cast.codes), _block_amaxes(lines, cast)
    amaxes = np.where(amaxes == 0, limit, amaxes)
    if cast.scales == E4M3:
        amax = np.abs(lines).max() if amax is None else np.float32(amax)
        whole = np.float32(2688) / amax
        stored = np.minimum(amaxes * (whole * (ONE / limit)), 448).astype(E4M3).astype(F32)
        factor, inverse = ONE / (stored * (ONE / whole)), stored * amax * (ONE / np.float32(2688))
    else:
        factor = limit / amaxes
        if cast.scales == E8M0:
            factor = np.exp2(-np.ceil(np.log2(amaxes * (ONE / limit), dtype=np.float64))).astype(
                F32
            )
        elif cast.power_of_two:
            factor = np.ldexp(ONE, np.frexp(factor)[1] - 1)
        inverse = ONE / factor
    scaled = lines * factor
    if cast.stream is not None:
        scaled = _round_stochastically(scaled, draw_bits(lines.shape, *seed, cast.stream) >> 8)
    decoded = np.clip(scaled, -limit, limit).astype(cast.codes).astype(F32) * inverse
    return decoded.T if cast.columnwise else decoded
