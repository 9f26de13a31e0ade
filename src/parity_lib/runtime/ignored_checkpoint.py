"""Did the user's function load the checkpoint that it was given? Its outputs cannot tell, if it loaded the original."""

from pathlib import Path

from parity_lib.common.errors import ParityError
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import Run, SequenceOutput
from parity_lib.core.generation import Sampling
from parity_lib.runtime.checkpoint import CONFIG_FILES, TOKENIZER_FILES, Checkpoint
from parity_lib.runtime.host import open_worker
from parity_lib.runtime.runner import Load
from parity_lib.runtime.weights.loaded import changed_tensors
from parity_lib.runtime.worker import Loaded, Worker


def holds_the_original(worker: Worker, given: Checkpoint, original: Checkpoint, folder: Path) -> str | None:
    """Where its tensors are visible: one that is not the given checkpoint's, and is the original's."""

    def changed(checkpoint: Checkpoint) -> set[str]:
        return {tensor.name for tensor in worker.apply(changed_tensors, checkpoint, folder)}

    folder.mkdir()
    if not (suspects := changed(given) & original.tensors().keys()):
        return None
    kept = sorted(suspects - changed(original))
    return f"its tensor {kept[0]} is the original model's, and not that checkpoint's" if kept else None


def needs_no_weights(
    request: Load, inputs: Inputs, first: Loaded, run: Run, folder: Path, timeout: float
) -> str | None:
    """Call the function on the checkpoint less its weights. One that reads them fails, or gives other outputs."""
    given = request.checkpoint
    for path in given.files(CONFIG_FILES + TOKENIZER_FILES):
        (link := folder / path.relative_to(given.folder)).parent.mkdir(parents=True, exist_ok=True)
        link.write_bytes(path.read_bytes())
    hollow = Load(
        request.engine, Checkpoint(str(folder), folder, given.trust_remote_code), request.dtype, request.device
    )
    try:
        with open_worker(request.engine, "candidate", timeout) as worker:
            same = worker.load(hollow, inputs).canary == first.canary
            if first.canary is None and run.passes:
                item = run.passes[0].items[0]
                sampling = Sampling(max_tokens=max(len(item.tokens), 1), stop_ids=tuple(inputs.stop_ids))
                (again,) = worker.generate([SequenceOutput(case=item.case)], sampling, [folder / "steps.safetensors"])
                same = again.tokens == item.tokens
    except ParityError:
        return None
    return "it gives the same outputs for a copy of that checkpoint without its weights" if same else None
