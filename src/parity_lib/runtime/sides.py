"""What the settings name for each side: a recording, or a checkpoint."""

from parity_lib.core.evidence.records import Recording
from parity_lib.core.evidence.storage import load_recording
from parity_lib.core.plugins import parse_engine
from parity_lib.core.settings import Settings
from parity_lib.runtime.checkpoint import Checkpoint, find_checkpoint


def recording_of(settings: Settings, role: str) -> Recording | None:
    engine = parse_engine(getattr(settings, role))
    return load_recording(engine.source) if engine.kind == "recording" else None


def checkpoint_of(settings: Settings, role: str) -> Checkpoint:
    if role == "candidate" and settings.candidate_model:
        return find_checkpoint(settings.candidate_model, settings.trust_remote_code)
    return find_checkpoint(settings.model, settings.trust_remote_code, settings.subfolder)
