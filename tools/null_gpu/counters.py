"""What a process has asked of the null GPU so far."""

import ctypes
from dataclasses import astuple, dataclass, fields
from operator import sub

_PROCESS = ctypes.CDLL(None)


@dataclass(frozen=True)
class Counts:
    """The difference of two readings is what happened between them."""

    launches: int  # kernels and copies
    waits: int  # times that the host has waited for the device
    collectives: int
    flops: int  # of cuBLAS's products

    @classmethod
    def now(cls) -> "Counts":
        return cls(*(ctypes.c_long.in_dll(_PROCESS, f"null_{field.name}").value for field in fields(cls)))

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(*map(sub, astuple(self), astuple(earlier)))
