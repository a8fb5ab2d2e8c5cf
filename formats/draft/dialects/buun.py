"""buun-llama-cpp and beellama.cpp."""

from ...gguf.header import Header
from .ik import Ik
from .provenance import DIALECT


class Buun(Ik):
    """ik's keys and names. The engines differ in what they compute from them."""

    name = "buun"

    def matches(self, header: Header) -> bool:
        """Only our own key tells the two apart, so others' files read as ik's."""
        return super().matches(header) and header.metadata.get(DIALECT) == self.name
