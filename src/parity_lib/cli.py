"""The `parity` command. Each subcommand imports what it needs, so that `--help` answers at once."""

import argparse
import io
import shlex
import shutil
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from parity_lib.common.garbage import collect_rarely
from parity_lib.review import commands as review
from parity_lib.serving import commands as serving
from parity_lib.suite import commands as suite

SHIPPED = "a shipped notebook, such as torch or mlx (`parity doctor` lists them)"
RECORD_OPTIONS = (
    "dtype",
    "device",
    "workload",
    "chat_template_kwargs",
    "limit",
    "max_tokens",
    "seed",
    "subfolder",
    "trust_remote_code",
)
INPUTS_OPTIONS = ("workload", "chat_template_kwargs", "limit", "context", "seed")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="parity",
        description="Show whether a faster inference path gives the same answers as its reference.",
        epilog="Exit status: 0 identical or equivalent, 1 different, 2 could not run, 3 inconclusive.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser(
        "run", help="execute a notebook, or a file of runs, and write the reports", allow_abbrev=False
    )
    run.add_argument("notebook", metavar="NAME", help=f"{SHIPPED}, a path to your own, or a .yml file of runs")
    run.add_argument(
        "-p", dest="parameters", nargs=2, action="append", default=[], metavar=("KEY", "VALUE"), help="set a parameter"
    )
    run.add_argument(
        "--out", metavar="DIR", help="the report's folder (default: outputs/NAME), or that of all of a file's reports"
    )
    suite.add_plan_options(run)
    run.set_defaults(command=_run)

    record = commands.add_parser("record", help="record one engine, to be judged elsewhere", allow_abbrev=False)
    record.add_argument(
        "engine", metavar="ENGINE", help="torch, mlx, mtplx, tilelang, laya, file.py:function, or a server's URL"
    )
    record.add_argument("--model", required=True, help="a hub name or a folder")
    record.add_argument("--out", required=True, metavar="DIR", help="the recording's folder")
    for name in RECORD_OPTIONS[:-1]:
        record.add_argument(f"--{name.replace('_', '-')}", help="as the notebooks' parameter")
    record.add_argument(
        "--trust-remote-code", action="store_const", const=True, help="let the model run code of its own"
    )
    record.add_argument(
        "-p",
        dest="parameters",
        nargs=2,
        action="append",
        default=[],
        metavar=("KEY", "VALUE"),
        help="any of the above by name, or a parameter of sampling, speculation, caching or a server",
    )
    record.set_defaults(command=_record)

    inputs = commands.add_parser(
        "inputs", help="list token ids, for a port in any language to save its logits for", allow_abbrev=False
    )
    inputs.add_argument("--model", required=True, help="a hub name or a folder")
    inputs.add_argument("--out", required=True, metavar="DIR", help="the folder, which is the candidate afterwards")
    for name in INPUTS_OPTIONS:
        inputs.add_argument(f"--{name.replace('_', '-')}", help="as the notebooks' parameter")
    inputs.add_argument("--trust-remote-code", action="store_true", help="let the model run code of its own")
    inputs.set_defaults(command=_inputs)

    new = commands.add_parser("new", help="copy a shipped notebook to edit")
    new.add_argument("notebook", metavar="NAME", help=f"{SHIPPED}, or start for the tutorial")
    new.add_argument("path", nargs="?", type=Path, metavar="PATH", help="where to put it (default: NAME.ipynb)")
    new.set_defaults(command=_new)

    miniature = commands.add_parser(
        "miniature", help="make a tiny random-weight version of a model, from its config alone", allow_abbrev=False
    )
    miniature.add_argument(
        "model", metavar="MODEL", help="a hub name, a folder with a config.json, or a model_type such as qwen3_moe"
    )
    miniature.add_argument("--out", required=True, metavar="DIR", help="the miniature's folder")
    miniature.add_argument("--seed", type=int, default=0, help="of its weights")
    miniature.add_argument(
        "--set", action="append", default=[], metavar="FIELD=VALUE", help="set a field of the miniature's config"
    )
    miniature.add_argument("--trust-remote-code", action="store_true", help="let the model run code of its own")
    miniature.set_defaults(command=_miniature)

    review.add_commands(commands)
    suite.add_commands(commands)
    serving.add_commands(commands)

    doctor = commands.add_parser("doctor", help="list the engines and devices that work here")
    doctor.set_defaults(command=_doctor)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    from parity_lib.common.errors import ParityError

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a case's name must not turn a verdict into a crash
    # jsonschema takes two seconds to import this where JupyterLab has installed it, and no notebook's schema needs it.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    collect_rarely()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return options.command(options)
    except (ParityError, OSError) as error:
        print(f"parity: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("parity: interrupted; nothing was written", file=sys.stderr)
    except Exception:  # Python's own status for this would be 1, which means `different`
        traceback.print_exc()
    return suite.COULD_NOT_RUN


def _run(options: argparse.Namespace) -> int:
    return suite.run_plan(options) if options.notebook.lower().endswith(suite.SUFFIXES) else _run_notebook(options)


def _run_notebook(options: argparse.Namespace) -> int:
    from parity_lib.common.errors import ParityError
    from parity_lib.core.verdicts import EXIT_CODES
    from parity_lib.report.folder import HTML_FILE
    from parity_lib.report.runner import run_notebook

    if misplaced := [name for name in suite.PLAN_OPTIONS if getattr(options, name) is not None]:
        raise ParityError(f"--{misplaced[0]} is for a .yml file of runs, and not for one notebook")
    parameters = dict(options.parameters) | ({} if options.out is None else {"out": options.out})
    verdict, folder = run_notebook(options.notebook, parameters)
    causes = [f"cause: {cause}" for cause in verdict["causes"]]
    limits = [f"limits: {' '.join(verdict['limits'])}"] if verdict["limits"] and not causes else []
    print(
        "\n".join([f"{verdict['verdict']}: {verdict['sentence']}", *causes, *limits, f"report: {folder / HTML_FILE}"])
    )
    return EXIT_CODES[verdict["verdict"]]


def _record(options: argparse.Namespace) -> int:
    from parity_lib.api import record_to
    from parity_lib.common.errors import refuse_unknown
    from parity_lib.core.settings import recorded_names
    from parity_lib.techniques.server.parameters import ServerParameters

    flags = {name: getattr(options, name) for name in RECORD_OPTIONS}
    refuse_unknown(
        dict(options.parameters),
        flags | dict.fromkeys([*recorded_names(), "timeout", *ServerParameters.__annotations__]),
    )
    given = dict(options.parameters) | {name: value for name, value in flags.items() if value is not None}
    recording = record_to(options.out, candidate=options.engine, model=options.model, **given)
    print("\n".join([repr(recording), *recording.notes, f"recording: {options.out}"]))
    return 0


def _inputs(options: argparse.Namespace) -> int:
    from parity_lib.techniques.ports.inputs import write_inputs
    from parity_lib.techniques.ports.listing import INPUTS_FILE

    given = {name: value for name in INPUTS_OPTIONS if (value := getattr(options, name)) is not None}
    inputs = write_inputs(options.out, model=options.model, trust_remote_code=options.trust_remote_code, **given)
    rows = sum(1 if inputs.classes else len(case.ids) for case in inputs.cases)
    judge = ["parity", "run", "torch", "-p", "model", options.model, "-p", "candidate", options.out]
    judge += ["-p", "seed", given["seed"]] if "seed" in given else []
    judge += ["-p", "trust_remote_code", "true"] if options.trust_remote_code else []
    print(
        f"{Path(options.out, INPUTS_FILE)}: {inputs!r}\n"
        f'Save each line\'s logits, {inputs.vocab_size:,} to a row, under its "file" '
        f"({4 * rows * inputs.vocab_size / 1e6:,.0f} MB in float32). Then: {shlex.join(judge)}"
    )
    return 0


def _miniature(options: argparse.Namespace) -> int:
    from parity_lib.common.errors import ParityError
    from parity_lib.common.strict_yaml import parse, typed
    from parity_lib.miniatures.twin import miniature

    pairs = [each.partition("=") for each in options.set]
    if wrong := [name for name, _, value in pairs if not (name and value)]:
        raise ParityError(f'--set takes FIELD=VALUE, and got "{wrong[0]}"')
    try:
        changes = {name: typed(parse(value)) for name, _, value in pairs}
    except ParityError as error:
        raise ParityError(f"a value of --set: {error}") from None
    folder = miniature(
        options.model, options.out, seed=options.seed, changes=changes, trust_remote_code=options.trust_remote_code
    )
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    print(f"{folder}: {size / 1e6:.1f} MB\nCheck a port on it: parity run mlx -p model {shlex.quote(str(folder))}")
    return 0


def _new(options: argparse.Namespace) -> int:
    from parity_lib.common.errors import ParityError
    from parity_lib.report.notebooks import TUTORIAL, find_notebook

    source = TUTORIAL if options.notebook == TUTORIAL.stem else find_notebook(options.notebook)
    target = options.path or Path()
    target = (
        target / source.name if target.is_dir() else target.with_name(f"{target.name.removesuffix('.ipynb')}.ipynb")
    )
    if target.exists():
        raise ParityError(f'"{target}" exists already; give another path')
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    advice = "Open it in JupyterLab." if source == TUTORIAL else f"Edit it in JupyterLab, then: parity run {target}"
    print(f"{target}\n{advice}")
    return 0


def _doctor(_: argparse.Namespace) -> int:
    from parity_lib.doctor import examine

    for name, finding in examine():
        print(f"{name:<12}{finding}", flush=True)
    return 0
