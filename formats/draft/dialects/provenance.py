"""Where a draft file came from, and the version of our own keys."""

from dataclasses import dataclass

from ...errors import DFlashError
from ...gguf.keys import NAME, OWN, STRING, U32, KeyReader, KeyWriter

FORMAT_VERSION = 2
DIALECT = OWN + "dialect"
_VERSION = OWN + "format_version"
_KEYS = {
    "name": NAME,
    "source": OWN + "source",
    "revision": OWN + "source_revision",
    "target_name": OWN + "target_name",
    "target_fingerprint": OWN + "target_fingerprint",
}


@dataclass(frozen=True)
class Provenance:
    """The draft's name, its checkpoint, and the target that it was converted for."""

    name: str | None = None
    source: str | None = None
    revision: str | None = None
    target_name: str | None = None
    target_fingerprint: str | None = None

    @property
    def saw_target(self) -> bool:
        """Whether we converted it with its target at hand, and so settled what depends on that."""
        return bool(self.source and self.target_fingerprint)


def write_provenance(keys: KeyWriter, provenance: Provenance, dialect: str, version: int) -> None:
    """Record `provenance`, and which dialect and version of our keys the file is in."""
    keys.put(_VERSION, U32, version)
    keys.put(DIALECT, STRING, dialect)
    for field, key in _KEYS.items():
        keys.put(key, STRING, getattr(provenance, field))


def read_provenance(keys: KeyReader) -> Provenance:
    """What the file records. A later version of our keys could change the maths: refuse it."""
    if (version := keys.count(_VERSION) or 0) > FORMAT_VERSION:
        cause = f"its keys are of version {version}, and this release reads up to {FORMAT_VERSION}"
        raise DFlashError(keys.header.path, cause, "Upgrade dflash-gguf.")
    return Provenance(**{field: keys.text(key) for field, key in _KEYS.items()})
