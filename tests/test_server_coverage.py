"""The added passes on real servers, honest and behind a relay that plants a fault."""

import os
import sys
import time

import ggufs
import pytest
import relays
from conftest import failing, noted, reason, verdicts
from ggufs import needs_llama_cpp
from test_servers import llama_cpp

import parity_lib
from parity_lib.common.processes import claim_port, running
from parity_lib.core.verdicts import is_pass
from parity_lib.passes import beyond_the_workload, chats_and_streams, decode, warm_requests
from parity_lib.serving.runtimes import is_ready
from parity_lib.serving.variables import NO_TELEMETRY

ADDED = {each.spec.id: each for each in (*beyond_the_workload(), chats_and_streams())}
CHATS = "/v1/chat/completions"


@pytest.fixture(scope="module")
def gguf(llama, tmp_path_factory):
    return ggufs.convert(llama, tmp_path_factory.mktemp("gguf") / "llama.gguf")


@pytest.fixture(scope="module")
def honest(gguf):
    with llama_cpp(gguf) as url:
        yield url


@pytest.fixture
def judge(check):
    def judge(url, *added, **more):
        passes = [decode(), warm_requests(), *(ADDED[name] for name in added)] if added else None
        return check(url, **{"dtype": "float32", "quick": False} | more, passes=passes)

    return judge


def relay(url, before=lambda path, body: None, after=lambda path, body, text: text, paths=None):
    """`before` edits each body, and `after` gives the text of each reply, which may be a stream."""

    def answer(path, body, _):
        if paths and path not in paths:
            return 404, "Not Found", {}
        sent = dict(body or {})
        if body:
            before(path, body)
        status, text = relays.forward_text(url, path, body)
        return status, after(path, sent, text) if status == 200 else text, {}

    return relays.answering(answer)


@needs_llama_cpp
class TestLlamaCpp:
    def test_an_honest_one_passes_all_of_them(self, honest, judge):
        result = judge(honest)
        added = {each.pass_id for each in result.evidence.comparisons[0].passes if each.spec.added}
        assert result.verdict == "equivalent" and added == {
            "wide",
            "settings",
            "long-answers",
            "long-decoding",
            "chats",
        }
        assert {"streams", "stop strings"} <= set(verdicts(result))
        limits = " ".join(result.limits)
        assert "Not checked on the server" not in limits and "frequency_penalty" in limits and "slots" in limits
        assert any(item.request == "joining" for item in result.evidence.comparisons[0].find("wide").items)

    def test_a_context_that_is_shorter_than_the_model_s_is_filled_and_stated(self, gguf, judge):
        with llama_cpp(gguf, "--ctx-size", "512") as url:
            result = judge(url, "long-decoding")
        assert result and "The longest prompt had 506 tokens" in result.limits[0]

    def test_a_cut_of_prompts_longer_than_the_workload_s(self, honest, judge):
        def cut(path, body):
            if path == "/completion" and len(body["prompt"]) > (1500 if isinstance(body["prompt"], str) else 600):
                body["prompt"] = body["prompt"][-300:]

        with relay(honest, cut) as url:
            assert "prompt lengths" in failing(judge(url, "long-decoding"))

    @pytest.mark.parametrize("field", [{"repeat_penalty": 1.0}, {"repeat_last_n": 1}, {"min_p": 0.0}, {"top_p": 1.0}])
    def test_a_setting_that_it_loses(self, honest, judge, field):
        with relay(honest, lambda path, body: body.update(field)) as url:
            assert failing(judge(url, "settings")) == {"sampling settings (float32)"}

    def test_a_stream_that_splits_characters(self, honest, judge):
        def split(path, body, text):
            broken = (each if each.isascii() or each == "\ufffd" else "\ufffd" * len(each.encode()) for each in text)
            return "".join(broken) if body.get("stream") else text

        with relay(honest, after=split) as url:
            result = judge(url, "chats")
        assert failing(result) == {"streams"} and "splits characters" in result.sentence

    def test_a_stream_that_adds_text(self, honest, judge):
        def repeat(path, body, text):
            return text.replace('"content":"', '"content":"so', 1) if body.get("stream") and path == CHATS else text

        with relay(honest, after=repeat) as url:
            assert f"at {CHATS}" in reason(judge(url, "chats"), "streams")

    @pytest.mark.parametrize("streamed", [False, True])
    def test_a_stop_string_that_it_misses(self, honest, judge, streamed):
        with relay(honest, lambda path, body: body.update(stop=[]) if ("stream" in body) == streamed else None) as url:
            result = judge(url, "chats")
        assert failing(result) == {"stop strings"} and ("in a stream" in result.sentence) == streamed

    def test_an_endpoint_for_chats_that_runs_another_prompt_of_the_same_length(self, honest, judge):
        def swap(path, body):
            if path == CHATS and body["max_tokens"] > 1:
                body["messages"] = [each | {"role": "system"} for each in body["messages"]]

        with relay(honest, swap) as url:
            assert "chat completions (float32)" in failing(judge(url, "chats"))

    def test_a_server_of_chats_alone(self, honest, gguf, judge, llama, tmp_path):
        with relay(honest, paths=("/v1/models", CHATS)) as url:
            result = judge(url)
            parity_lib.record_to(tmp_path / "saved", model=llama, candidate=url, dtype="float32", workload="quick")
        assert result.verdict == "equivalent" and noted(result, "sent as a user's turn")
        assert "streams" in verdicts(result) and result.evidence.comparisons[0].find("long-decoding")
        assert judge(str(tmp_path / "saved"))
        with llama_cpp(gguf, "--rope-freq-base", "10000") as faulty, relay(faulty, paths=(CHATS,)) as url:
            assert "cold requests (float32)" in failing(judge(url))

    def test_a_template_that_is_wrong_only_for_tools(self, llama_copy, judge, tmp_path):
        path = llama_copy / "chat_template.jinja"
        plain, tools = path.read_text(), "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
        path.write_text(tools + plain)
        wrong = tools.replace("name", "description") + plain
        with llama_cpp(
            ggufs.convert(llama_copy, tmp_path / "t.gguf", edit=lambda writer: writer.add_chat_template(wrong))
        ) as url:
            assert '"chat/tools"' in reason(judge(url, "wide", model=llama_copy), "other texts and chats")


def test_mlx_lm_server_passes_all_but_stop_strings(llama, judge):
    """It stops only where the stop string's own tokens come, though it takes the string out wherever it occurs."""
    port = claim_port("127.0.0.1")
    command = [sys.executable, "-m", "mlx_lm.server", "--model", llama, "--host", "127.0.0.1", "--port", str(port)]
    with running(command, env=os.environ | NO_TELEMETRY, cwd="/") as process:
        while not is_ready(url := f"http://127.0.0.1:{port}"):
            assert process.poll() is None
            time.sleep(0.1)
        result = judge(url, request_timeout=60)
    assert {check.name for check in result.checks if not is_pass(check.verdict)} <= {"stop strings"}
    assert {"streams", "sampling settings (float32)", "long answers (float32)"} <= set(verdicts(result))
