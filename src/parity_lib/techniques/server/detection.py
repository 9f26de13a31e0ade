"""Find out which server this is, and which of its models is meant."""

import re
from typing import Any

from parity_lib.common.errors import ParityError, suggest
from parity_lib.common.privacy import public_name
from parity_lib.techniques.server.client import Client
from parity_lib.techniques.server.dialects import COMPLETIONS, GREETING, Dialect, LlamaCpp, MlxLm, Tgi, Vllm
from parity_lib.techniques.server.ollama import Ollama
from parity_lib.techniques.server.replies import reading
from parity_lib.techniques.server.sglang import Sglang

MLX_VERSION = re.compile(r"\d+\.\d+\.\d+\S*-\d+\.\d+\.\d+\S*-(macOS|Linux|Windows)")


def connect(client: Client, served_model: str | None, model: str) -> Dialect:
    with reading("a list of models"):
        cards = {str(card["id"]): card for card in client.optional("/v1/models").get("data") or []}
        owners = {str(card.get("owned_by") or "") for card in cards.values()}
    if owners <= {""} and _is_mlx_lm(client, served_model):
        return MlxLm(client, served_model or MlxLm.unnamed, {})
    if owners == set(cards) and str((info := client.optional("/info")).get("router")).startswith("text-generation"):
        adapter = None if served_model in cards else served_model
        return Tgi(client, adapter or Tgi.unnamed, {"version": info.get("version")})
    name = served_model or (next(iter(cards)) if len(cards) == 1 else model)
    listed = name in cards or f"{name}:latest" in cards
    if cards and not listed and not (served_model and len(cards) == 1 and owners != {"vllm"}):
        hint = client.quote(suggest(name, cards))
        raise ParityError(f'the server has no model "{public_name(name)}"; set served_model: {hint}')
    with reading("a description of its model"):
        return _dialect(client, name, cards.get(name, {}), owners)


def _dialect(client: Client, name: str, card: dict[str, Any], owners: set[str]) -> Dialect:
    if owners == {"vllm"}:
        version = client.optional("/version").get("version")
        return Vllm(client, name, {"version": version, "context": card.get("max_model_len")})
    if owners == {"sglang"} and "model_path" in (client.optional("/model_info") or client.optional("/get_model_info")):
        version = client.optional("/server_info").get("version")
        return Sglang(client, name, {"version": version, "context": card.get("max_model_len")})
    if owners == {"llamacpp"} and "total_slots" in (found := client.optional("/props")):
        width = (card.get("meta") or {}).get("n_vocab")
        facts = {"version": found.get("build_info"), "slots": found["total_slots"]}
        facts |= {"context": found["default_generation_settings"].get("n_ctx")}
        facts |= {"width": None if width is None else int(width), "template": found.get("chat_template")}
        facts |= {"file": found.get("model_path"), "bytes": (card.get("meta") or {}).get("size")}
        return LlamaCpp(client, name, facts)
    version = Dialect(client, name, {}).require_answer().version
    if version == "fp_ollama":
        return Ollama(client, name, {"version": client.optional("/api/version").get("version")})
    return Dialect(client, name, {"version": version})


def _is_mlx_lm(client: Client, served_model: str | None) -> bool:
    """It lists every model in the hub's cache, and loads whichever a request names, so none may be guessed."""
    body = {"model": served_model or MlxLm.unnamed, "prompt": GREETING, "max_tokens": 1}
    return bool(MLX_VERSION.match(str(client.optional(COMPLETIONS, body).get("system_fingerprint"))))
