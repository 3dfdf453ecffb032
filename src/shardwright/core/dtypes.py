"""Element types, under NumPy's and JAX's names, and what each file format calls them."""

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    size_bytes: int
    safetensors: str | None = None
    tensorflow: str | None = None
    tensorflow_code: int | None = None
    torch_storage: str | None = None


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", 8, "F64", "DT_DOUBLE", 2, "DoubleStorage"),
        DType("float32", 4, "F32", "DT_FLOAT", 1, "FloatStorage"),
        DType("float16", 2, "F16", "DT_HALF", 19, "HalfStorage"),
        DType("bfloat16", 2, "BF16", "DT_BFLOAT16", 14, "BFloat16Storage"),
        DType("float8_e4m3fn", 1, "F8_E4M3", "DT_FLOAT8_E4M3FN", 25),
        DType("float8_e5m2", 1, "F8_E5M2", "DT_FLOAT8_E5M2", 24),
        DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ", "DT_FLOAT8_E4M3FNUZ", 26),
        DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ", "DT_FLOAT8_E5M2FNUZ", 28),
        DType("float8_e8m0fnu", 1, "F8_E8M0"),
        DType("float8_e4m3b11fnuz", 1),
        DType("float8_e4m3", 1),
        DType("float8_e3m4", 1),
        DType("int4", 1),  # NumPy and Flax give each value a byte
        DType("uint4", 1),
        DType("int64", 8, "I64", "DT_INT64", 9, "LongStorage"),
        DType("int32", 4, "I32", "DT_INT32", 3, "IntStorage"),
        DType("int16", 2, "I16", "DT_INT16", 5, "ShortStorage"),
        DType("int8", 1, "I8", "DT_INT8", 6, "CharStorage"),
        DType("uint64", 8, "U64", "DT_UINT64", 23),
        DType("uint32", 4, "U32", "DT_UINT32", 22),
        DType("uint16", 2, "U16", "DT_UINT16", 17),
        DType("uint8", 1, "U8", "DT_UINT8", 4, "ByteStorage"),
        DType("bool", 1, "BOOL", "DT_BOOL", 10, "BoolStorage"),
        DType("complex64", 8, "C64", "DT_COMPLEX64", 8, "ComplexFloatStorage"),
        DType("complex128", 16, None, "DT_COMPLEX128", 18, "ComplexDoubleStorage"),
        DType("string", 0, None, "DT_STRING", 7),
    )
}

_SPELLINGS = {
    str(spelling).lower(): dtype.name for dtype in DTYPES.values() for spelling in dtype[:1] + dtype[2:] if spelling
}
_SPELLINGS |= {name.replace("storage", "tensor"): ours for name, ours in _SPELLINGS.items()}  # torch.HalfTensor
_SPELLINGS |= {"half": "float16", "float": "float32", "double": "float64", "long": "int64"}
_SPELLINGS |= {f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)}


def dtype_named(spelling: object) -> str | None:
    """Our name for `DT_FLOAT`, `torch.float32`, `F32`, `FloatStorage` or TensorFlow's code 1; `None` if unknown."""
    return _SPELLINGS.get(str(spelling).lower().rpartition(".")[2].removesuffix("_ref"))


def canonical_dtype(spelling: object) -> str:
    """Like `dtype_named`, but an unknown spelling is kept, for `checked_tree` to refuse by name."""
    return dtype_named(spelling) or str(spelling)
