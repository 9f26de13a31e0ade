"""Render a chat, so that both sides have the same date and the same template arguments."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from types import SimpleNamespace
from typing import Any
from unittest import mock

from parity_lib.common.errors import ParityError
from parity_lib.common.privacy import foreign
from parity_lib.workloads import Case

FIXED_DATE = datetime(2025, 6, 15, 12)
"""What a template's clock shows, so that a run repeats and recordings of any two days agree."""
GIVEN = {"messages", "tools", "documents", "add_generation_prompt", "strftime_now", "raise_exception"}
GENERATION_TAG = re.compile(r"{%-?\s*(end)?generation\s*-?%}")


def render(case: Case, tokenizer: Any, messages: list[dict[str, Any]], now: datetime) -> str:
    options = case.template_arguments
    answers = messages[-1]["role"] != "assistant" and not options.get("continue_final_message")
    try:
        with _clock_at(now):
            return tokenizer.apply_chat_template(
                messages, tokenize=False, **{"add_generation_prompt": answers} | options
            )
    except Exception as error:
        raise ParityError(f'case "{case.id}" was refused by the model\'s chat template: {foreign(error)}') from None


@contextmanager
def _clock_at(now: datetime) -> Iterator[None]:
    """transformers has no argument for the time that `strftime_now` reads."""
    from transformers.utils import chat_template_utils

    with mock.patch.object(chat_template_utils, "datetime", SimpleNamespace(now=lambda: now)):
        yield


def _sources(tokenizer: Any) -> Sequence[str]:
    template = tokenizer.chat_template or {}
    return [template] if isinstance(template, str) else list(template.values())


def days_around(tokenizer: Any) -> list[datetime]:
    """What another clock may show during this run, past midnight or in another time zone. None if no date is read."""
    if not any("strftime_now" in source for source in _sources(tokenizer)):
        return []
    return [datetime.now() + timedelta(days=days) for days in (0, 1, -1)]


def free_arguments(tokenizer: Any) -> list[str]:
    """The names that the template reads and that a caller may leave out, such as `enable_thinking`."""
    from jinja2 import Environment, TemplateError, meta

    environment, names = Environment(extensions=["jinja2.ext.loopcontrols"]), set[str]()
    for source in _sources(tokenizer):
        try:
            names |= meta.find_undeclared_variables(environment.parse(GENERATION_TAG.sub("", source)))
        except TemplateError:  # transformers says what is wrong with it, when a chat is rendered
            continue
    return sorted(name for name in names - GIVEN if not name.endswith("_token"))
