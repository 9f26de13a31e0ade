"""`parity serve` and `parity bind`, on records written by hand. No model is loaded."""

import hashlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from parity_lib import cli
from parity_lib.common import digests
from parity_lib.common.errors import ParityError
from parity_lib.common.privacy import scrub
from parity_lib.common.processes import claim_port
from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.serving.builds import installed_build
from parity_lib.serving.devices import device_kind
from parity_lib.serving.files import BINDING, MANIFEST, PROOFS
from parity_lib.serving.gate import read_claim, verify_files
from parity_lib.serving.runtimes import temporary_server

FILES = {"model.safetensors": save({}), "config.json": b"{}", "tokenizer.json": b"{}", "model.gguf": b"GGUF"}
HEAD = {"enabled": True, "num_speculative_tokens": 1, "source_tensor_count": 15, "storage": "lossless"}
PRECISION = {"weights": "bfp8", "kv": "bf16"}
# It stands in for a runtime's program, to show what it is given and when it is stopped. Real ones: test_checkpoint.py.
PROGRAM = f"""#!{sys.executable}
import http.server, json, os, pathlib, sys
here = pathlib.Path(__file__).parent
class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(503 if (here / "loading").exists() else 200)
        self.end_headers()
    log_message = lambda *_: None
(here / "part").write_text(json.dumps([os.getpid(), sys.argv[1:], dict(os.environ)]))
(here / "part").rename(here / "given.json")
if sys.argv[1] != "run":
    http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Health).serve_forever()
"""


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def write(folder, manifest, proof=None, modes=(False, True)):
    folder.mkdir(exist_ok=True)
    for name, data in FILES.items():
        (folder / name).write_bytes(data)
    manifest = {"scope": "text-only-no-vision-with-mtp", "precision": PRECISION, "mtp": HEAD} | manifest
    (folder / MANIFEST).write_text(json.dumps(manifest))
    for mtp in modes:
        fields = {
            "exact_logits_equal": True,
            "tokens_compared": 64,
            "manifest_sha256": sha256((folder / MANIFEST).read_bytes()),
            "precision": manifest["precision"],
            "runtime_environment": {"QWEN36_MTP": str(int(mtp))},
            "runtime_sources": {"model.py": "abc"},
        }
        (folder / PROOFS[mtp]).write_text(json.dumps(fields | (proof or {})))
    return folder


@pytest.fixture
def parity(capsys):
    def run(*arguments):
        before = signal.getsignal(signal.SIGTERM)
        status = cli.main([str(argument) for argument in arguments])
        signal.signal(signal.SIGTERM, before)
        printed = capsys.readouterr()
        return status, printed.out, printed.err

    return run


@pytest.fixture
def programs(tmp_path, monkeypatch):
    folder = tmp_path / "programs" / "bin"
    folder.mkdir(parents=True)
    for name in ("vllm", "llama-server", "docker"):
        (folder / name).write_text(PROGRAM)
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    return folder


@pytest.fixture
def proven(tmp_path, programs):
    """A folder as parity leaves it."""

    def make(runtime="vllm", manifest=None, proof=None, modes=(False,)):
        own = {"format": "parity-manifest/1", "precision": "bfloat16", "scope": "text-only-no-vision", "mtp": {}}
        own["files"] = {name: sha256(data) for name, data in FILES.items()}
        fields = {"format": "parity-proof/1", "runtime": runtime, "runtime_sources": installed_build(runtime)}
        return write(tmp_path / "model", own | (manifest or {}), fields | (proof or {}), modes)

    return make


@pytest.fixture
def command(parity):
    def printed(folder, *more):
        status, out, err = parity("serve", "--checkpoint", folder, "--print-command", *more)
        assert status == 0, err
        return shlex.split(out)

    return printed


@pytest.fixture
def refusal(parity):
    def message(folder, *more):
        status, out, err = parity("serve", "--checkpoint", folder, "--print-command", *more)
        assert (status, out, err.count("\n")) == (2, "", 1), err
        return err

    return message


def test_the_server_gets_the_launch_options_of_its_proof(proven, command):
    options = {"tensor_parallel_size": 4, "enable_expert_parallel": True, "enforce_eager": False}
    found = " ".join(command(proven(proof={"launch_options": options})))
    assert "--tensor-parallel-size 4 --enable-expert-parallel --host" in found


@pytest.mark.parametrize(
    ("options", "words"),
    [({"tokenizer": "other"}, "not launched with"), ({"max_num_seqs": "2 --x"}, "cannot be"), (["--x"], "expected")],
)
def test_other_launch_options_are_refused(proven, refusal, options, words):
    assert words in refusal(proven(proof={"launch_options": options}))


class TestTenstorrent:
    @pytest.fixture
    def bound(self, tmp_path, parity):
        def make(manifest=None, proof=None):
            assert parity("bind", write(tmp_path / "native", {}))[0] == 0
            return write(tmp_path / "native", manifest or {}, proof), "--cache-root", tmp_path / "cache"

        return make

    def test_the_whole_command(self, bound, command, tmp_path):
        folder, *cache = bound(proof={"runtime_environment": {"QWEN36_MTP": "1", "MESH": "P150", "HF_MODEL": "x"}})
        manifest = sha256((folder / MANIFEST).read_bytes())
        identity = sha256(f'{{"manifest": "{manifest}", "runtime_sources": {{"model.py": "abc"}}}}'.encode())
        expected = f"""docker run --rm --name qwen9b-native-api --publish 127.0.0.1:8001:8000
            --device /dev/tenstorrent:/dev/tenstorrent -v /dev/hugepages:/dev/hugepages
            -v /dev/hugepages-1G:/dev/hugepages-1G -v {folder}:/model:ro -v {tmp_path}/cache:/cache
            --workdir /home/container_app_user/tt-metal
            --entrypoint /home/container_app_user/tt-metal/python_env/bin/python
            -e HF_HUB_OFFLINE=1 -e HF_MODEL=/model -e MESH=P150 -e MODEL_WEIGHTS_DIR=/model
            -e QWEN36_EVAL_PRECISION={{"weights":"bfp8","kv":"bf16"}} -e QWEN36_MTP=1 -e TORCHDYNAMO_DISABLE=1
            -e TRANSFORMERS_OFFLINE=1 -e TT_CACHE_PATH=/cache/{identity} -e VLLM_TARGET_DEVICE=tt
            qwen35-tt-native-quant:mtp -m vllm.entrypoints.openai.api_server --model /model
            --served-model-name Qwen/Qwen3.5-9B --host 0.0.0.0 --port 8000 --max-model-len 8192 --max-num-seqs 1
            --block-size 64 --max-num-batched-tokens 16384 --seed 9472 --enable-auto-tool-choice
            --tool-call-parser qwen3_coder --reasoning-parser qwen3 --limit-mm-per-prompt {{"image":0,"video":0}}
            --additional-config
            {{"tt":{{"trace_region_size":1073741824,"l1_small_size":24576,"sample_on_device_mode":"decode_only"}}}}
            --speculative-config {{"method":"mtp","num_speculative_tokens":1}}"""
        assert command(folder, *cache) == expected.split()
        assert not (tmp_path / "cache").exists()

    def test_with_mtp_off(self, bound, command):
        words = command(*bound(), "--mtp", "off", "--runtime", "tenstorrent", "--image", "other", "--port", "9")
        assert {"QWEN36_MTP=0", "other", "127.0.0.1:9:8000"} <= set(words)
        assert "--speculative-config" not in words

    @pytest.mark.parametrize(
        ("manifest", "proof", "flags", "words"),
        [
            ({}, {"exact_logits_equal": "true"}, "", "exact_logits_equal"),
            ({}, {"tokens_compared": 0}, "", "tokens_compared"),
            ({}, {"tokens_compared": True}, "", "tokens_compared"),
            ({}, {"manifest_sha256": "0" * 64}, "", "manifest_sha256"),
            ({}, {"precision": {"weights": "bfp4"}}, "", "precision"),
            ({}, {"runtime_environment": {"QWEN36_MTP": "0"}}, "", "MTP mode"),
            ({}, {"runtime_environment": {}}, "--mtp off", "MTP mode"),
            ({"scope": "with-vision"}, {}, "", "scope"),
            ({"mtp": HEAD | {"enabled": 1}}, {}, "", "mtp.enabled"),
            ({"mtp": HEAD | {"num_speculative_tokens": 2}}, {}, "", "mtp.num_speculative_tokens"),
            ({"mtp": HEAD | {"source_tensor_count": 14}}, {}, "--mtp off", "all 15 MTP tensors"),
            ({"mtp": HEAD | {"storage": "bfp8"}}, {}, "", "mtp.storage"),
            ({}, {}, "--max-model-len 8193", "at most 8192"),
            ({}, {}, "--max-model-len 127", "at least 128"),
            ({}, {}, "--port 0", "--port"),
            ({}, {}, "--port 65536", "--port"),
            ({}, {}, "--image=--privileged", "--image"),
            ({}, {}, "--runtime vllm", "'tenstorrent'"),
        ],
    )
    def test_refuses(self, bound, refusal, manifest, proof, flags, words):
        assert words in refusal(*bound(manifest, proof), *flags.split())

    @pytest.mark.parametrize(
        "name", ["LD_PRELOAD", "LD_AUDIT", "PYTHONPATH", "PATH", "BASH_ENV", "VLLM_PLUGINS", "A=B", "-v", "EXTRA_ARGS"]
    )
    def test_a_proof_loads_no_code(self, bound, refusal, name):
        assert name in refusal(*bound(proof={"runtime_environment": {"QWEN36_MTP": "1", name: "x"}}))

    def test_the_cache_is_apart_from_the_checkpoint(self, bound, refusal, tmp_path):
        folder, *_ = bound()
        (tmp_path / "link").symlink_to(folder)
        for cache in (folder, folder / "cache", tmp_path, tmp_path / "link"):
            assert "independent" in refusal(folder, "--cache-root", cache)
        assert "--cache-root" in refusal(folder)

    def test_docker_runs_only_once_the_device_is_owned(self, bound, parity, programs, tmp_path):
        arguments = ["serve", "--checkpoint", *map(str, bound())]
        status, out, err = parity(*arguments)
        assert status == 2
        assert "--device-ownership-confirmed" in err
        assert not (programs / "given.json").exists()
        subprocess.run([sys.executable, "-m", "parity_lib", *arguments, "--device-ownership-confirmed"], check=True)
        assert json.loads((programs / "given.json").read_text())[1] == shlex.split(out)[1:]
        assert (tmp_path / "cache").is_dir()


class TestBind:
    def test_pins_files_from_then_on(self, tmp_path, parity, command, refusal):
        folder, cache = write(tmp_path / "native", {}), ("--cache-root", tmp_path / "cache")
        before = (folder / MANIFEST).read_bytes()
        assert "parity bind" in refusal(folder, *cache)
        assert parity("bind", folder)[0] == parity("bind", folder)[0] == 0
        assert (folder / MANIFEST).read_bytes() == before
        assert command(folder, *cache)[0] == "docker"
        (folder / "config.json").write_text("{ }")
        status, _, err = parity("bind", folder)
        assert status == 2
        assert "config.json was changed" in err
        assert "config.json was changed" in refusal(folder, *cache)

    def test_needs_a_proof_and_weights(self, tmp_path, parity):
        assert "tokens_compared" in parity("bind", write(tmp_path / "a", {}, {"tokens_compared": 0}))[2]
        folder = write(tmp_path / "b", {})
        (folder / "model.gguf").unlink()
        (folder / "model.safetensors").write_bytes(b"")
        assert "holds no weights" in parity("bind", folder)[2]
        assert not (folder / BINDING).exists()

    def test_names_the_runtime_of_a_proof_that_does_not(self, tmp_path, programs, parity, command, refusal):
        folder = write(tmp_path / "native", {"precision": "float16"})
        assert "--runtime vllm" in refusal(folder, "--runtime", "vllm")
        assert parity("bind", folder, "--runtime", "vllm")[0] == 0
        assert command(folder)[1:5] == ["serve", str(folder), "--dtype", "float16"]

    def test_cannot_excuse_a_change_from_a_manifest_s_digests(self, proven, parity, refusal):
        folder = proven()
        (folder / "config.json").write_text("{ }")
        assert parity("bind", folder)[0] == 2
        files = {name: sha256((folder / name).read_bytes()) for name in FILES}
        (folder / BINDING).write_text(json.dumps({"format": "parity-binding/1", "runtime": "vllm", "files": files}))
        assert "config.json was changed" in refusal(folder)


class TestFiles:
    @pytest.mark.parametrize("name", FILES)
    def test_a_changed_or_removed_file_is_named(self, proven, command, refusal, name):
        path = proven() / name
        command(path.parent)
        dates = path.stat()
        path.write_bytes(FILES[name][:-1] + b"!")
        os.utime(path, ns=(dates.st_atime_ns, dates.st_mtime_ns))
        assert f"{name} was changed" in refusal(path.parent)
        path.unlink()
        assert f"{name} was removed" in refusal(path.parent)

    @pytest.mark.parametrize("name", ["model-2.safetensors", "chat_template.jinja", "deep/.hidden", "a/.git/b"])
    def test_an_added_file_is_named(self, proven, refusal, name):
        folder = proven()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
        assert f"{name} was added" in refusal(folder)

    def test_a_move_a_touch_and_git_change_nothing(self, proven, command, tmp_path):
        folder = proven().rename(tmp_path / "moved")
        (folder / "config.json").touch()
        (folder / ".git").mkdir()
        (folder / ".git" / "HEAD").touch()
        (tmp_path / "current").symlink_to(folder)
        assert str(folder) in command(tmp_path / "current")

    def test_no_link_leads_out(self, proven, refusal, tmp_path):
        folder = proven()
        (folder / "config.json").rename(tmp_path / "config.json")
        (folder / "config.json").symlink_to(tmp_path / "config.json")
        assert "config.json in" in refusal(folder)

    def test_a_pipe_is_refused_and_not_read(self, proven, refusal):
        os.mkfifo(proven() / "pipe")
        assert "not a regular file" in refusal(proven())

    @pytest.mark.parametrize("name", ["../outside", "/outside", "a/../../outside"])
    def test_a_manifest_stays_in_its_folder(self, proven, refusal, name):
        assert "outside its folder" in refusal(proven(manifest={"files": {name: "0" * 64}}))
        assert "outside its folder" in refusal(proven("llama.cpp", {"gguf": name}))

    @pytest.mark.parametrize(("target", "words"), [("../w.safetensors", "outside"), (".cache/w", "no proof covers")])
    def test_so_does_an_index(self, tmp_path, parity, target, words):
        folder = write(tmp_path / "native", {})
        (folder / ".cache").mkdir()
        (folder / target).touch()
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": target}}))
        assert words in parity("bind", folder)[2]

    def test_a_file_is_hashed_once_a_run_and_again_if_written(self, proven, monkeypatch):
        checkpoint, read = Checkpoint("model", proven()), []
        hash_file = digests.fingerprint_file
        monkeypatch.setattr(digests, "fingerprint_file", lambda path: read.append(path.name) or hash_file(path))
        monkeypatch.setattr(time, "time_ns", lambda now=time.time_ns: now() + 2 * digests.COARSE_TICK)
        first = checkpoint.fingerprint()
        assert checkpoint.fingerprint() == first
        assert sorted(read) == ["config.json", "model.safetensors"]
        (checkpoint.folder / "config.json").write_text("{ }")
        assert checkpoint.fingerprint() != first
        digests.forget_digests()
        checkpoint.fingerprint()
        assert read.count("model.safetensors") == 2


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)


class TestProofs:
    def test_each_runtime_s_command(self, proven, command):
        folder = proven("vllm", {"mtp": HEAD | {"source_tensor_count": 3}}, modes=(False, True))
        assert command(folder)[-4:] == ["--host", "127.0.0.1", "--port", "8001"]
        assert "--speculative-config" not in command(folder)
        assert {"--speculative-config", "32768"} <= set(command(folder, "--mtp", "on", "--max-model-len", "32768"))
        assert str(folder / "model.gguf") in command(proven("llama.cpp"))
        assert "parity_lib.engines.mlx.server" in command(proven("mlx"))

    @pytest.mark.parametrize(
        ("flags", "words"),
        [
            ("--runtime mlx", "runtime 'vllm'"),
            ("--runtime tenstorrent", "runtime 'vllm'"),
            ("--dtype float16", "precision 'bfloat16'"),
            ("--mtp on", "no equivalence-mtp.json"),
            ("--image x", "tenstorrent alone"),
            ("--trust-remote-code", "without the checkpoint's own code"),
        ],
    )
    def test_is_for_one_runtime_precision_and_mode(self, proven, refusal, flags, words):
        assert words in refusal(proven(), *flags.split())

    def test_a_plain_proof_under_the_other_name(self, proven, refusal):
        folder = proven(manifest={"mtp": HEAD})
        (folder / PROOFS[False]).rename(folder / PROOFS[True])
        assert "another MTP mode" in refusal(folder, "--mtp", "on")

    def test_what_else_it_was_made_with(self, proven, parity, refusal):
        folder = proven(proof={"max_model_len": 4096, "fixed_context": True, "budget": 0.5})
        _, out, err = parity("serve", "--checkpoint", folder, "--print-command")
        assert "--max-model-len 4096" in out
        assert "0.5 nats" in err
        assert "RoPE factors" in refusal(folder, "--max-model-len", "8192")

    def test_torch_is_not_served(self, proven, refusal):
        assert "runtime 'torch'" in refusal(proven("torch"))

    def test_another_build_of_the_runtime(self, proven, refusal, programs):
        folder = proven("llama.cpp")
        (programs / "llama-server").write_text(f"{PROGRAM}\n")
        assert "another build" in refusal(folder)

    @pytest.mark.parametrize(
        "variable", [{"LD_PRELOAD": "a"}, {"LLAMA_ARG_MODEL": "a"}, {"VLLM_X": "/a"}, {"HTTP_PROXY": "a"}]
    )
    def test_sets_only_its_runtime_s_tuning(self, proven, refusal, variable):
        folder = proven(proof={"runtime_environment": {"QWEN36_MTP": "0"} | variable})
        assert next(iter(variable)) in refusal(folder)

    def test_adds_no_argument(self, proven, command, refusal):
        plain = command(proven())
        assert command(proven(proof={"arguments": ["--trust-remote-code"], "command": "sh"})) == plain
        assert "precision" in refusal(proven(manifest={"precision": "--trust-remote-code"}))

    def test_damaged_or_saved_with_a_bom(self, proven, command, refusal):
        path = proven() / PROOFS[False]
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes() + b"\r\n")
        command(path.parent)
        for damage in (b"", b"[]", b'{"format": "parity-proof/2"}'):
            path.write_bytes(damage)
            assert path.name in refusal(path.parent)

    @settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(
        key=st.sampled_from(["exact_logits_equal", "manifest_sha256", "precision", "runtime_environment", "runtime"]),
        value=JSON,
        files=JSON,
    )
    def test_no_other_value_is_admitted(self, proven, key, value, files):
        if (key, value) != ("exact_logits_equal", True):
            with pytest.raises(ParityError):
                read_claim(proven(proof={key: value}), "vllm")
        with pytest.raises(ParityError):
            verify_files(read_claim(proven(manifest={"files": files})))


class TestDevices:
    @pytest.fixture
    def lists(self, programs):
        """llama.cpp's own list, from a file, so that the program and its digest stay the same."""
        (programs / "llama-server").write_text(f"#!{sys.executable}\nprint(open({str(programs / 'list')!r}).read())")
        return lambda *lines: (programs / "list").write_text("\n  ".join(["Available devices:", *lines]))

    def test_a_proof_holds_on_its_own_kind_of_device_alone(self, lists, proven, command, refusal):
        cpu, gpu = "BLAS: MKL (0 MiB, 0 MiB free)", "CUDA0: NVIDIA H100 (81089 MiB, 80563 MiB free)"
        for device, own, other in (("cpu", [cpu], [cpu, gpu]), ("cuda", [gpu], [])):
            folder = proven("llama.cpp", proof={"device": device, "device_observed": True})
            lists(*own)
            assert command(folder)
            lists(*other)
            assert f"made on the device {device}, and here llama.cpp would run on" in refusal(folder)

    def test_a_runtime_that_does_not_say_is_refused(self, lists, proven, refusal):
        assert "does not say which" in refusal(proven("llama.cpp", proof={"device": "cpu", "device_observed": True}))

    @pytest.mark.parametrize("runtime", ["mlx", "vllm"])
    def test_other_runtimes_are_held_to_it_too(self, runtime, proven, command, refusal):
        assert command(proven(runtime, proof={"device": device_kind(runtime, {}, False), "device_observed": True}))
        assert "made on the device vulkan" in refusal(
            proven(runtime, proof={"device": "vulkan", "device_observed": True})
        )

    def test_an_earlier_proof_is_held_only_to_a_device_that_placed_its_runtime(self, proven, parity, refusal):
        for runtime, device in (("mlx", "auto"), ("vllm", "cuda")):
            folder = proven(runtime, proof={"device": device})
            status, _, said = parity("serve", "--checkpoint", folder, "--print-command")
            assert status == 0 and "does not say which kind of device" in said
        absent = "mps" if sys.platform == "linux" else "cuda"
        assert "made on the device" in refusal(proven("mlx", proof={"device": absent}))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class TestRunning:
    @pytest.fixture
    def start(self, programs):
        started = []

        def gate(folder):
            arguments = ["-m", "parity_lib", "serve", "--checkpoint", folder, "--port", str(claim_port("127.0.0.1"))]
            started.append(process := subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True))
            until((programs / "given.json").exists)
            return process, *json.loads((programs / "given.json").read_text())

        yield gate
        for process in started:
            process.terminate()
            process.wait()

    def test_the_server_gets_the_proof_s_environment_and_ends_with_the_gate(self, proven, start, monkeypatch):
        folder = proven(proof={"runtime_environment": {"QWEN36_MTP": "0", "VLLM_PROVEN": "1"}})
        altering = {"LLAMA_ARG_LORA": "a", "VLLM_ATTENTION_BACKEND": "a", "MLX_X": "1", "NVIDIA_TF32_OVERRIDE": "1"}
        for name, value in (altering | {"VLLM_PROVEN": "0", "VLLM_API_KEY": "k", "CUDA_VISIBLE_DEVICES": "3"}).items():
            monkeypatch.setenv(name, value)
        gate, pid, _, environment = start(folder)
        assert not environment.keys() & altering
        kept = {"VLLM_PROVEN": "1", "VLLM_API_KEY": "k", "CUDA_VISIBLE_DEVICES": "3", "VLLM_NO_USAGE_STATS": "1"}
        assert kept.items() <= environment.items()
        gate.terminate()
        assert "VLLM_ATTENTION_BACKEND" in gate.communicate()[1]
        assert gate.returncode == 0
        assert gone(pid)

    def test_a_file_that_is_swapped_and_put_back_while_it_loads(self, proven, start, programs):
        (programs / "loading").touch()
        gate, pid, *_ = start(folder := proven())
        (folder / "config.json").write_text("{ }")
        (folder / "config.json").write_bytes(FILES["config.json"])
        assert "while it loaded, config.json was changed" in gate.communicate()[1]
        assert gate.returncode == 2
        assert gone(pid)

    def test_weights_that_are_written_to_while_it_runs(self, proven, start):
        gate, pid, *_ = start(folder := proven("llama.cpp"))
        assert any("serving model at" in line for line in gate.stderr)
        (folder / "README.md").touch()
        (folder / "model.gguf").write_bytes(b"GGUX")
        assert "model.gguf was changed while it ran" in gate.stderr.read()
        assert gate.wait() == 2
        assert gone(pid)

    @pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a child of its parent's death")
    def test_a_gate_that_is_killed_leaves_no_server(self, proven, start):
        gate, pid, *_ = start(proven())
        gate.kill()
        until(lambda: gone(pid))

    def test_a_port_in_use_is_left_to_its_owner(self, proven, parity, programs):
        with socket.create_server(("127.0.0.1", 0)) as owner:
            status, _, err = parity("serve", "--checkpoint", proven(), "--port", owner.getsockname()[1])
        assert status == 2
        assert "never stops another process" in err
        assert not (programs / "given.json").exists()

    def test_a_temporary_server_that_fails_or_never_loads(self, programs, tmp_path):
        (programs / "loading").touch()
        with pytest.raises(ParityError, match="not ready"), temporary_server("vllm", tmp_path, timeout=0.2):
            pass
        (programs / "vllm").write_text("#!/bin/sh\necho 'ValueError: no such model' >&2; exit 3")
        with pytest.raises(ParityError, match=r"status 3.*no such model") as raised, temporary_server("vllm", tmp_path):
            pass
        assert scrub(str(raised.value)) == "vllm exited with status 3 as it started"
