"""The quantized GGUF files that each of our quantizations is compared with."""

from pathlib import Path

# The first of each has about our number of bits, and sets the limit on our error.
RIVALS = {"int8": ["Q8_0"], "int4": ["Q4_0", "Q4_K_M"]}


def quantized(gguf: Path, kind: str) -> Path:
    """Where peer-files.sh leaves the 16-bit `gguf` once it is quantized."""
    return gguf.with_stem(f"{gguf.stem}-{kind}")
