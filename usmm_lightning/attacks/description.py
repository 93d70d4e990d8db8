"""Text that identifies an attack's part."""

from functools import partial
from uuid import uuid4

from usmm_lightning.models.identity import compute_identity
from usmm_lightning.utils.hashing import compute_hash

_PROCESS_TOKEN = uuid4().hex


def _get_name(part: object) -> str:
    if isinstance(part, list | tuple):
        return "+".join(map(_get_name, part))
    return _get_name(part.func) if isinstance(part, partial) else getattr(part, "__name__", type(part).__name__)


def describe_part(part: object) -> str:
    """Return ``name#digest``, where the digest covers the part's code and settings and is equal in every process."""
    # A part with unreadable state equals only itself, so its examples are never reused by another process.
    digest = compute_identity(part).digest or compute_hash([], _PROCESS_TOKEN, id(part))
    return f"{_get_name(part)}#{digest}"
