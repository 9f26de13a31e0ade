"""transformers models."""

from parity_lib.core.engines import Engine

ATTENTIONS = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")
ENGINE = Engine(
    "torch",
    f"{__name__}.model",
    needs=("torch", "transformers"),
    options=ATTENTIONS,
    extra_options=("compile", "merged"),
    adopts="torch.nn",
    shares_tokenizer=True,
)
