from collections.abc import Sequence

from .kernels import Kernels

class Compute:
    threads: int
    kernels: Kernels | None
    def __init__(
        self,
        threads: int,
        instruction_set: str | None,
        devices: Sequence[str] = (),
        repack: bool = True,
    ) -> None: ...

def take_error() -> str: ...
def device_names(accelerators: bool = False) -> list[str]: ...
def supports_rpc() -> bool: ...
def add_rpc_server(endpoint: bytes) -> list[str]: ...
