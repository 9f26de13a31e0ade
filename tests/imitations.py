"""TGI, LM Studio and SGLang as their docs and source describe them, each in front of a real llama.cpp."""

from relays import LENIENT, answering, forward

NOT_FOUND = 404, "Not Found", {}


def complete(url, prompt, max_tokens, **fields):
    """With every sampler of llama.cpp's off, unless it is given."""
    plain = {"top_k": 0, "top_p": 1, "min_p": 0, "return_tokens": True, **LENIENT}
    status, reply = forward(url, "/completion", plain | fields | {"prompt": prompt, "n_predict": max_tokens})
    assert status == 200, reply
    return reply


def as_text(reply):
    choice = {"text": reply["content"], "logprobs": None}
    choice["finish_reason"] = "length" if reply["stop_type"] == "limit" else "stop"
    usage = {"prompt_tokens": reply["tokens_evaluated"], "completion_tokens": reply["tokens_predicted"]}
    return {"choices": [choice], "usage": usage}


def given(body, *names):
    return {name: body[name] for name in names if name in body}


def tgi(url):
    """It refuses ids, a `top_p` of 1 and an adapter that it lacks. Its completions have no logprobs and no `top_k`."""

    def answer(path, body, _):
        if path == "/v1/chat/completions":
            return *forward(url, path, body | LENIENT), {}
        if path != "/v1/completions":
            pages = {"/v1/models": {"data": [{"id": "org/tiny", "owned_by": "org/tiny"}]}}
            return (pages | {"/info": {"router": "text-generation-router", "version": "3.3.6"}}).get(path, NOT_FOUND)
        if not (isinstance(body["prompt"], str) and 0 < body.get("top_p", 0.5) < 1 and body["model"] == "tgi"):
            return 422, {"error": "Input validation error", "error_type": "validation"}, {}
        return as_text(complete(url, body["prompt"], body["max_tokens"], **given(body, "temperature", "top_p", "seed")))

    return answering(answer)


def lm_studio(url):
    """It takes text alone, ignores fields that it lacks, and has a `repeat_penalty` unless told otherwise."""

    def answer(path, body, _):
        if path == "/v1/models":
            return {"data": [{"id": "tiny", "owned_by": "organization_owner"}]}
        if path == "/v1/chat/completions":
            return *forward(url, path, body | LENIENT), {}
        if path != "/v1/completions":
            return {"error": "Unexpected endpoint or method"}
        if not isinstance(body["prompt"], str):
            return 400, {"error": "'prompt' must be a string"}, {}
        sampler = {"repeat_penalty": 1.1} | given(body, "temperature", "top_p", "top_k", "seed", "repeat_penalty")
        return as_text(complete(url, body["prompt"], body["max_tokens"], **sampler))

    return answering(answer)


def sglang(url):
    """It refuses a sampling parameter that it lacks. A prefix is reused only under the salt that it was cached with."""
    salts = set()
    known = {"temperature", "max_new_tokens", "top_p", "top_k", "min_p", "sampling_seed", "logit_bias"}
    known |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}

    def entry(each):
        return [each["logprob"], each["id"], None]

    def tops(reply):
        return [[entry(each) for each in step["top_logprobs"]] for step in reply.get("completion_probabilities", [])]

    def scores(ids, width):
        """llama.cpp lists nothing for a token that ends inside a character."""
        replies = (complete(url, ids[:end], 1, temperature=0, n_probs=width) for end in range(1, len(ids)))
        return [None, *(next(iter(tops(reply)), None) for reply in replies)]

    def generate(body):
        sampler, prompt = body["sampling_params"], body.get("input_ids") or body["text"]
        if set(sampler) - known or sampler.get("top_k") == 0:
            return 400, {"error": {"message": "invalid sampling parameters"}}, {}
        width = max(body["top_logprobs_num"], 1) if body.get("return_logprob") else 0
        fields = given(sampler, "temperature", "top_p", "top_k", "logit_bias") | {"n_probs": width}
        fields |= {"seed": sampler.get("sampling_seed", -1), "cache_prompt": body.get("cache_salt") in salts}
        salts.add(body.get("cache_salt"))
        reply = complete(url, prompt, sampler["max_new_tokens"], **fields)
        meta = as_text(reply)["usage"] | {"cached_tokens": reply["timings"]["cache_n"]}
        meta["finish_reason"] = {"type": as_text(reply)["choices"][0]["finish_reason"]}
        if len(steps := reply.get("completion_probabilities", [])) == len(reply["tokens"]):
            meta |= {"output_token_logprobs": list(map(entry, steps)), "output_top_logprobs": tops(reply)}
        if body.get("logprob_start_len") == 0:
            meta["input_top_logprobs"] = scores(prompt, width)
        return {"text": reply["content"], "meta_info": meta}

    def answer(path, body, _):
        if path == "/generate":
            return generate(body)
        if body and path.startswith("/v1/"):
            return *forward(url, path, body | LENIENT), {}
        pages = {"/v1/models": {"data": [{"id": "/models/tiny", "owned_by": "sglang", "max_model_len": 1024}]}}
        return (pages | {"/model_info": {"model_path": "/models/tiny"}}).get(path, NOT_FOUND)

    return answering(answer)
