"""A small byte-level tokenizer, trained on the built-in workload."""

from typing import Any

import tokenizers
import transformers

from parity_lib.workloads import load_workload

TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
TOOLS = "{% for tool in tools or [] %}<s>tool\n{{ tool | tojson }}</s>\n{% endfor %}"


def texts() -> list[str]:
    return [case.text for case in load_workload("sample").cases] + ["Answer Yes or No. A B C D E F 1 2 3 4 5"] * 5


def tokenizer(size: int, wrap: bool = False, template: str = TEMPLATE) -> Any:
    """With `wrap` it is an encoder's, which puts a token at each end and has no chat template."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts(), size, special_tokens=["<s>", "</s>", "<pad>", "<mask>"], show_progress=False)
    if wrap:
        bpe.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bpe.to_str()),
        chat_template=None if wrap else template,
        **{"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"},
    )
